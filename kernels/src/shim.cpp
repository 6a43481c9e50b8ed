// What tch does not bind: an autograd node whose backward is written in Rust, and two facts about libtorch itself.

#include <ATen/Context.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/headeronly/version.h>

#include <stdexcept>

using at::Tensor;
using torch::autograd::variable_list;

// One input of a node during its backward. Rust takes over `saved`, and hands over `gradient` or leaves it null.
struct Slot {
  Tensor* saved;
  bool wanted;
  Tensor* gradient;
};

// Takes over the tensors in `incoming`. Returns false after a panic.
// Gives null, or why it failed. That text lasts until the next call from the same thread.
using Backward = const char* (*)(const void* closure, Slot* slots, Tensor* const* incoming);
using Drop = void (*)(void* closure);

namespace {

struct RustNode final : torch::autograd::Node {
  RustNode(void* closure, Backward backward, Drop drop) : closure(closure, drop), backward(backward) {}

  variable_list apply(variable_list&& grads) override {
    variable_list inputs;
    {
      std::lock_guard<std::mutex> lock(mutex_);
      for (const auto& input : saved) inputs.push_back(input.unpack());
    }
    std::vector<Slot> slots;
    for (size_t i = 0; i < inputs.size(); ++i) {
      slots.push_back({new Tensor(std::move(inputs[i])), task_should_compute_output(i), nullptr});
    }
    std::vector<Tensor*> incoming;
    for (auto& grad : grads) incoming.push_back(grad.defined() ? new Tensor(std::move(grad)) : nullptr);

    if (const char* failure = backward(closure.get(), slots.data(), incoming.data())) {
      throw std::runtime_error(failure);
    }
    variable_list results;
    for (const auto& slot : slots) {
      std::unique_ptr<Tensor> gradient(slot.gradient);
      results.push_back(gradient ? std::move(*gradient) : Tensor());
    }
    return results;
  }

  // Frees activations as the last backward pass goes by, which halves the peak memory of an episode.
  void release_variables() override {
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto& input : saved) input.reset_data();
  }

  std::string name() const override { return "KshotFusedBackward"; }

  std::unique_ptr<void, Drop> closure;
  Backward backward;
  std::vector<torch::autograd::SavedVariable> saved;
};

}  // namespace

extern "C" void kshot_record(const Tensor* const* inputs, size_t input_count, const Tensor* const* outputs,
                             size_t output_count, bool saves, void* closure, Backward backward, Drop drop) noexcept {
  variable_list sources;
  for (size_t i = 0; i < input_count; ++i) sources.push_back(*inputs[i]);
  if (!torch::autograd::compute_requires_grad(sources)) return drop(closure);

#if TORCH_VERSION_MINOR == 11
  // `deleteNode` frees a long chain of nodes without recursion. Later releases do that in `Node` itself.
  const std::shared_ptr<RustNode> node(new RustNode(closure, backward, drop), torch::autograd::deleteNode);
#else
  const auto node = c10::make_intrusive<RustNode>(closure, backward, drop);
#endif
  node->set_next_edges(torch::autograd::collect_next_edges(sources));
  for (const auto& source : sources) node->saved.emplace_back(saves ? source : Tensor(), false);
  for (size_t i = 0; i < output_count; ++i) torch::autograd::set_history(*outputs[i], node);
}

extern "C" uint64_t kshot_built_against() noexcept { return TORCH_ABI_VERSION; }

extern "C" void kshot_exact_cudnn() noexcept {
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setDeterministicCuDNN(true);
}
