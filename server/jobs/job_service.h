// Connects gRPC's JobService to the job table and the jobs' memberships.
#pragma once

#include "absl/functional/any_invocable.h"
#include "gradwire/v1/jobs.grpc.pb.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

class JobService : public v1::JobService::CallbackService {
 public:
  explicit JobService(Runtime& runtime) : runtime_(runtime) {}

  grpc::ServerBidiReactor<v1::AttendRequest, v1::AttendResponse>* Attend(
      grpc::CallbackServerContext* context) override;
  grpc::ServerUnaryReactor* ListJobs(grpc::CallbackServerContext* context,
                                     const v1::ListJobsRequest* request,
                                     v1::ListJobsResponse* response) override;
  grpc::ServerUnaryReactor* GetJob(grpc::CallbackServerContext* context,
                                   const v1::GetJobRequest* request,
                                   v1::GetJobResponse* response) override;
  grpc::ServerUnaryReactor* RestartJob(grpc::CallbackServerContext* context,
                                       const v1::RestartJobRequest* request,
                                       v1::RestartJobResponse* response) override;
  grpc::ServerUnaryReactor* DeleteJob(grpc::CallbackServerContext* context,
                                      const v1::DeleteJobRequest* request,
                                      v1::DeleteJobResponse* response) override;

 private:
  // Checks the token, runs `work` on the job strand, and answers with its status.
  grpc::ServerUnaryReactor* Answer(grpc::CallbackServerContext& context,
                                   absl::AnyInvocable<absl::Status()> work);

  Runtime& runtime_;
};

}  // namespace gradwire::server
