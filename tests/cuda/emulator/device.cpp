// Gives torch a CUDA device whose memory is the host's.
//
// Its tensors are plain ones with CUDA's dispatch keys, so autocast, composite operators and autograd do what they
// do on a GPU. At the bottom, each operator relabels its tensors and runs the CPU's kernel.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>
#include <set>

using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::Stream;

constexpr DeviceIndex DEVICES = 2;
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[DEVICES] = {};
extern "C" {
long long waits = 0;  // the operators that would have waited for the device
}

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  static DeviceIndex index(Device device) { return device.has_index() ? device.index() : current_device; }
  Device getDevice() const override { return Device(c10::kCUDA, current_device); }
  void setDevice(Device device) const override { current_device = index(device); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return Device(c10::kCUDA, std::exchange(current_device, index(device)));
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::UNSAFE, Device(c10::kCUDA, index(device)), current_streams[index(device)]);
  }
  Stream getNewStream(Device device, int) const override {
    static c10::StreamId made = 0;
    return Stream(Stream::UNSAFE, Device(c10::kCUDA, index(device)), ++made);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    return Stream(Stream::UNSAFE, stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  // All work is done by the time that it is queued.
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(DeviceIndex) const override {}
};

// As Philox's is, the state is a seed and an offset, which each operator that draws moves on.
struct Counter : c10::GeneratorImpl {
  struct State {
    uint64_t words[2] = {c10::default_rng_seed_val, 0};
  };
  std::shared_ptr<State> shared;
  uint64_t (&state)[2] = shared->words;
  bool resets_rnn = true;  // cuDNN's dropout is seeded again after any change but a draw
  explicit Counter(DeviceIndex index, std::shared_ptr<State> given = std::make_shared<State>())
      : GeneratorImpl(Device(c10::kCUDA, index), c10::DispatchKeySet(DispatchKey::CUDA)), shared(given) {}
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Counter>(device_.index(), shared);
  }
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0, resets_rnn = true; }
  void set_offset(uint64_t offset) override { state[1] = offset, resets_rnn = true; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override { return set_current_seed(c10::detail::getNonDeterministicRandom()), state[0]; }
  void set_state(const c10::TensorImpl& given) override {
    TORCH_CHECK(given.is_cpu() && given.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(state, given.data(), sizeof state);
    resets_rnn = true;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto copy = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(copy.data_ptr(), state, sizeof state);
    return copy.getIntrusivePtr();
  }
  Counter* clone_impl() const override {
    auto copy = new Counter(device_.index());
    std::memcpy(copy->state, state, sizeof state);
    return copy;
  }
};

static at::Generator* default_generators = new at::Generator[DEVICES];

struct Hooks : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void init() const override {}
  DeviceIndex deviceCount() const override { return DEVICES; }
  int getNumGPUs() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  DeviceIndex current_device() const override { return ::current_device; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators[index < 0 ? ::current_device : index];
  }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Counter>(index); }
};

static void relabel(const c10::Storage& storage, Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

static void relabel(const at::Tensor& tensor, Device device) {
  if (!tensor.has_storage()) return;
  relabel(tensor.storage(), device);
  tensor.unsafeGetTensorImpl()->_change_backend_component_keys(device);
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(tensor.storage());
}

static void each_tensor(const c10::IValue& value, const std::function<void(const at::Tensor&)>& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) each_tensor(item, visit);
}

// One call's arguments, which are on the CPU for as long as this lives.
struct OnHost {
  std::vector<std::pair<at::Tensor, Device>> tensors;
  std::vector<std::pair<c10::Storage, Device>> storages;
  std::set<c10::TensorImpl*> arguments;

  void take(const c10::Storage& storage) {
    if (!storage.device().is_cuda()) return;
    storages.emplace_back(storage, storage.device());
    relabel(storage, c10::kCPU);
  }
  void take(const at::Tensor& tensor) {
    arguments.insert(tensor.unsafeGetTensorImpl());
    if (!tensor.is_cuda()) return;
    tensors.emplace_back(tensor, tensor.device());
    if (tensor.has_storage()) take(tensor.storage());
    relabel(tensor, c10::kCPU);
  }
  ~OnHost() {
    for (auto& [storage, device] : storages) relabel(storage, device);
    for (auto& [tensor, device] : tensors) relabel(tensor, device);
  }
};

// The CPU's generator stands in for a device's, for as long as this lives.
struct Drawing {
  at::Generator host = at::detail::getDefaultCPUGenerator(), before = host.clone();
  Counter* counter;

  explicit Drawing(const at::Generator& generator) : counter(generator.get<Counter>()) {
    host.set_current_seed(counter->state[0] * 2654435761u + counter->state[1] * 40503 + 1);
  }
  ~Drawing() {
    auto twister = host.get<at::CPUGeneratorImpl>();
    if (twister->engine().data().next_) counter->state[1] += 4;
    host.set_state(before.get_state());
  }
};

static bool is_among(const std::string& name, std::initializer_list<const char*> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// Whether CUDA's kernel takes this argument from the host. It is stricter about 0-dim tensors than a few kernels are.
static bool may_be_on_host(const c10::OperatorHandle& op, const c10::Argument& formal, const at::Tensor& tensor) {
  auto name = op.schema().name().substr(std::strlen("aten::"));
  if (is_among(name, {"copy_", "copy", "is_set_to"}) || name.rfind("_foreach", 0) == 0) return true;
  if (is_among(formal.name(), {"lengths", "batch_sizes", "input_lengths", "target_lengths"})) return true;
  if (name.find("index") != name.npos && formal.name() == "indices") return true;
  bool is_written = formal.alias_info() && formal.alias_info()->isWrite();
  return !tensor.dim() && !is_written;
}

static void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static std::recursive_mutex lock;
  std::lock_guard<std::recursive_mutex> held(lock);
  const auto& schema = op.schema();
  const auto& formals = schema.arguments();
  size_t first = stack->size() - formals.size();
  std::optional<Device> found, asked;
  std::optional<at::Generator> generator;
  for (size_t i = 0; i < formals.size(); i++)
    each_tensor((*stack)[first + i], [&](const at::Tensor& x) { found = !found && x.is_cuda() ? x.device() : found; });
  OnHost host;
  for (size_t i = 0; i < formals.size(); i++) {
    each_tensor((*stack)[first + i], [&](const at::Tensor& x) {
      bool fits = !found || x.device() == *found || schema.name() == "aten::copy_" || (x.is_cpu() && may_be_on_host(op, formals[i], x));
      TORCH_CHECK(fits, "Expected all tensors to be on the same device, but found ", *found, " and ", x.device(), " in ", schema.name());
    });
  }
  bool to_host = schema.name() == "aten::copy_" && (*stack)[first].toTensor().is_cpu();
  for (size_t i = first; i < stack->size(); i++) {
    auto& value = (*stack)[i];
    each_tensor(value, [&](const at::Tensor& x) { host.take(x); });
    if (value.isStorage()) host.take(value.toStorage());
    if (value.isGenerator()) generator = value.toGenerator(), value = c10::IValue();
    if (value.isDevice()) asked = value.toDevice();
    if (value.isDevice() && asked->is_cuda()) value = Device(c10::kCPU);
  }
  Device device = asked.value_or(found.value_or(Device(c10::kCUDA)));
  if (device.is_cuda()) device.set_index(Guard::index(device));
  waits += to_host || device.is_cpu() || op.hasTag(at::Tag::data_dependent_output) || schema.name() == "aten::nonzero";
  std::optional<Drawing> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded) && device.is_cuda()) {
    TORCH_CHECK(!generator || generator->device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    drawing.emplace(generator.value_or(default_generators[device.index()]));
  }
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  for (size_t i = first; i < stack->size(); i++)
    each_tensor((*stack)[i], [&](const at::Tensor& x) {
      if (!device.is_cuda() || !x.is_cpu() || host.arguments.count(x.unsafeGetTensorImpl())) return;
      // So that an element that no thread writes does not pass for the right one.
      if (schema.name().rfind("aten::empty", 0) == 0 && x.storage().nbytes() < 1 << 26)
        std::memset(x.storage().mutable_data(), 0x7F, x.storage().nbytes());
      relabel(x, device);
    });
}

struct Installation {
  std::atomic<const c10::impl::DeviceGuardImplInterface*>& slot = c10::impl::device_guard_impl_registry[int(c10::kCUDA)];
  const c10::impl::DeviceGuardImplInterface* guard = slot.exchange(new Guard);
  // torch makes its hooks once and has no way to replace them, but they are nothing except a table of methods.
  void** hooks = (void**)&at::detail::getCUDAHooks();
  void* methods = std::exchange(*hooks, *(void**)new Hooks);
  std::vector<c10::RegistrationHandleRAII> kernels;

  Installation() {
    struct : c10::WarningHandler {
      void process(const c10::Warning&) override {}  // that kernels are overridden
    } quiet;
    c10::WarningUtils::WarningHandlerGuard quietly(&quiet);
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const auto& name : dispatcher.getAllOpNames()) {
      auto op = dispatcher.findSchema(name);
      auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
      if (op && name.getNamespace() == "aten" &&
          (has(DispatchKey::CPU) || has(DispatchKey::CUDA) || has(DispatchKey::CompositeExplicitAutograd) ||
           has(DispatchKey::CompositeExplicitAutogradNonFunctional)))
        kernels.push_back(dispatcher.registerImpl(
            name, DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunction<run_on_host>(), {}, nullptr, "emulator"));
    }
  }
  ~Installation() { slot = guard, *hooks = methods; }
};

static Installation* installation;

extern "C" void install() { installation = new Installation; }
extern "C" void uninstall() { delete installation; }
extern "C" void set_default_generator(int index, c10::GeneratorImpl* generator) {
  default_generators[index] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}
