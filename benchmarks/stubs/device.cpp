// A CUDA device for torch that only allocates, from the host's memory. It has just the operators that `.backward()` and
// the benchmark's eager code call, and each gives its result without computing it.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

using at::Tensor;
using std::optional;

static const c10::Device GPU(c10::kCUDA, 0);

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return GPU; }
  c10::Device exchangeDevice(c10::Device) const override { return GPU; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, GPU); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

struct Hooks : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void init() const override {}
  c10::DeviceIndex deviceCount() const override { return 1; }
};

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = malloc(bytes);
    return {memory, memory, free, GPU};
  }
  void copy_data(void*, const void*, size_t) const override {}
};

static Allocator* allocator = new Allocator;

static Tensor allocated(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_generic(shape, strides, allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype);
}

static Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                            optional<at::Layout>, optional<at::Device>, optional<bool>) {
  return allocated(shape, strides, dtype.value_or(at::kFloat));
}

static Tensor empty(at::IntArrayRef shape, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
                    optional<bool>, optional<at::MemoryFormat> format) {
  auto keys = c10::DispatchKeySet(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(shape, allocator, keys, dtype.value_or(at::kFloat), format);
}

static Tensor binary(const Tensor& a, const Tensor&) { return empty(a.sizes(), a.scalar_type(), {}, {}, {}, {}); }
static Tensor add(const Tensor& a, const Tensor& b, const at::Scalar&) { return binary(a, b); }
static Tensor& add_(Tensor& a, const Tensor&, const at::Scalar&) { return a; }
static Tensor& copy_(Tensor& a, const Tensor&, bool) { return a; }
static Tensor& fill_(Tensor& a, const at::Scalar&) { return a; }
static Tensor sum(const Tensor& a, optional<at::ScalarType>) { return allocated({}, {}, a.scalar_type()); }

namespace at::native {
Tensor as_strided_tensorimpl(const Tensor&, IntArrayRef, IntArrayRef, optional<int64_t>);
}

extern "C" void install() {
  c10::impl::device_guard_impl_registry[int(c10::kCUDA)] = new Guard;
  // torch has no way to replace its hooks, but they are nothing except a table of methods.
  *(void**)&at::detail::getCUDAHooks() = *(void**)new Hooks;
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  aten.impl("empty_strided", empty_strided).impl("empty.memory_format", empty);
  aten.impl("as_strided", at::native::as_strided_tensorimpl).impl("fill_.Scalar", fill_).impl("copy_", copy_);
  aten.impl("mul.Tensor", binary).impl("add.Tensor", add).impl("add_.Tensor", add_).impl("sum", sum);
}

// What torch's binding of this name does in a CUDA build, without Python's headers.
struct _object;
extern "C" {
long PyTuple_Size(_object*), PyLong_AsSsize_t(_object*);
_object *PyTuple_GetItem(_object*, long), *PyCFunction_NewEx(void*, _object*, _object*);
}
_object* THPVariable_Wrap(const at::TensorBase&);

struct Dtype {
  void* header[2];
  at::ScalarType type;
};

static _object* empty_strided_cuda(_object*, _object* arguments) {
  c10::SmallVector<int64_t, 8> sizes[2];
  for (int which : {0, 1}) {
    auto tuple = PyTuple_GetItem(arguments, which);
    for (long i = 0; i < PyTuple_Size(tuple); i++) sizes[which].push_back(PyLong_AsSsize_t(PyTuple_GetItem(tuple, i)));
  }
  return THPVariable_Wrap(allocated(sizes[0], sizes[1], ((Dtype*)PyTuple_GetItem(arguments, 2))->type));
}

extern "C" _object* empty_strided_binding() {
  static struct {
    const char* name = "_empty_strided_cuda";
    decltype(&empty_strided_cuda) function = empty_strided_cuda;
    int takes_tuple = 1;
    const char* doc = nullptr;
  } method;
  return PyCFunction_NewEx(&method, nullptr, nullptr);
}
