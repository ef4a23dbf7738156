// How much memory this process may really use.
#pragma once

#include <cstdint>
#include <filesystem>

namespace gradwire::server {

// The least limit of this process's control groups and those above them, of either version, as
// containers, systemd and Slurm set them; or UINT64_MAX. /proc and /sys are below `root`.
uint64_t CgroupMemoryLimit(const std::filesystem::path& root = "/");

// The least of that, the machine's memory, and what ulimit -v and -d leave once the server has
// started, with `threads` as its --threads. Under those two, it also keeps malloc from mapping an
// arena for every thread, so call it before any starts.
uint64_t UsableMemoryBytes(size_t threads);

}  // namespace gradwire::server
