cmake_minimum_required(VERSION 3.28)
project(consumer LANGUAGES CXX)

find_package(gradwire REQUIRED)
add_executable(consumer consumer.cc)
target_link_libraries(consumer PRIVATE gradwire::torch)
