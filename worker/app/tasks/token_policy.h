// The policy and the game of `gradwire-worker rlhf`. A prompt has 2 to 8 random tokens, and each
// token of the response earns 1 if it counts on from the token before.
#pragma once

#include <utility>

#include "gradwire/torch/replay.h"
#include "torch/nn.h"

namespace gradwire::app {

class TokenPolicy : public torch::nn::Module {
 public:
  // Tokens count from 1, as 0 is padding. A random response earns 1 / kVocabulary a token.
  static constexpr int64_t kVocabulary = 16;

  // Experience as a language model's rollout would pad it: prompts on the left and responses on the
  // right. Its info has each item's mean reward.
  Batch Rollout(int64_t count) {
    constexpr int64_t kLongestPrompt = 8;
    constexpr int64_t kLongestResponse = 4;
    const torch::NoGradGuard no_gradients;
    const torch::Tensor lengths = torch::randint(2, kLongestPrompt + 1, {count, 1});
    torch::Tensor tokens = torch::randint(1, kVocabulary + 1, {count, kLongestPrompt}) *
                           (torch::arange(kLongestPrompt) >= kLongestPrompt - lengths);
    const torch::Tensor acting = torch::arange(kLongestResponse) < lengths;
    for (int64_t i = 0; i < kLongestResponse; ++i) {
      const torch::Tensor chances = actor_(Hidden(tokens).select(1, -1)).softmax(1);
      tokens = torch::cat({tokens, (chances.multinomial(1) + 1) * acting.narrow(1, i, 1)}, 1);
    }
    const auto [log_probs, values] = Score(tokens, kLongestResponse);
    const torch::Tensor before = tokens.narrow(1, kLongestPrompt - 1, kLongestResponse);
    const torch::Tensor right = tokens.slice(1, kLongestPrompt) == before % kVocabulary + 1;
    const torch::Tensor rewards = (right * acting).to(torch::kFloat);
    return {.tensors = {{"sequences", tokens},
                        {"attention_mask", tokens != 0},
                        {"action_mask", acting},
                        {"action_log_probs", log_probs},
                        {"values", values},
                        {"returns", rewards},
                        {"advantages", rewards - values}},
            .info = {{"reward", rewards.sum(1) / acting.sum(1)}}};
  }

  // PPO's clipped objective, and the critic's error.
  torch::Tensor Loss(const Batch& batch) {
    const torch::Tensor& acting = batch.tensors.at("action_mask");
    const torch::Tensor& advantages = batch.tensors.at("advantages");
    const auto [log_probs, values] = Score(batch.tensors.at("sequences"), acting.size(1));
    const torch::Tensor ratio = (log_probs - batch.tensors.at("action_log_probs")).exp();
    const torch::Tensor gain = torch::min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages);
    const torch::Tensor error = (values - batch.tensors.at("returns")).square();
    return (error / 2 - gain).masked_select(acting).mean();
  }

  // The mean squared error of the values in that many new rollouts.
  double CriticError(int64_t count) {
    const Batch batch = Rollout(count);
    const torch::Tensor& acting = batch.tensors.at("action_mask");
    return batch.tensors.at("advantages").masked_select(acting).square().mean().item<double>();
  }

 private:
  // At each place: from its token, and the mean of the tokens up to it that are not padding.
  torch::Tensor Hidden(const torch::Tensor& tokens) {
    const torch::Tensor present = (tokens != 0).unsqueeze(2);
    const torch::Tensor embedded = embedding_(tokens) * present;
    const torch::Tensor context = embedded.cumsum(1) / present.cumsum(1).clamp_min(1);
    return torch::tanh(mixer_(torch::cat({embedded, context}, 2)));
  }

  // The log-probability and the value of each of the last `actions` tokens.
  std::pair<torch::Tensor, torch::Tensor> Score(const torch::Tensor& tokens, int64_t actions) {
    const torch::Tensor hidden = Hidden(tokens).slice(1, -actions - 1, -1);
    const torch::Tensor chosen = (tokens.slice(1, -actions) - 1).clamp_min(0).unsqueeze(2);
    return {actor_(hidden).log_softmax(2).gather(2, chosen).squeeze(2), critic_(hidden).squeeze(2)};
  }

  torch::nn::Embedding embedding_ =
      register_module("embedding", torch::nn::Embedding(kVocabulary + 1, 32));
  torch::nn::Linear mixer_ = register_module("mixer", torch::nn::Linear(64, 64));
  torch::nn::Linear actor_ = register_module("actor", torch::nn::Linear(64, kVocabulary));
  torch::nn::Linear critic_ = register_module("critic", torch::nn::Linear(64, 1));
};

}  // namespace gradwire::app
