// CUDA's driver, and the calls of its runtime that CuPy makes for a launch. They succeed and do nothing.

int device = 0;
long long launches = 0;
// For a test that wants to see what arrives.
void (*on_load)(const char *path);
void (*on_launch)(const unsigned *sizes, void *stream, void **arguments);

int cuModuleLoad(void **module, const char *path) {
  if (on_load) on_load(path);
  *module = &device;
  return 0;
}

int cuModuleUnload(void *module) { return 0; }

int cuModuleGetFunction(void **function, void *module, const char *name) {
  *function = &device;
  return 0;
}

int cuLaunchKernel(void *function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared, void *stream, void **arguments, void **extra) {
  const unsigned sizes[] = {blocks_x, blocks_y, blocks_z, threads_x, threads_y, threads_z, shared};
  if (on_launch) on_launch(sizes, stream, arguments);
  launches++;
  return function != &device || extra;
}

int getDevice(void) { return device; }
int getDeviceCount(void) { return 2; }

// Cython wants a new reference from this one.
void *Py_BuildValue(const char *format, ...);
void *_ensure_context(void) { return Py_BuildValue(""); }
