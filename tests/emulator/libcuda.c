/* A stand-in libcuda.so.1. cuda.bindings finds every entry point through cuGetProcAddress, which asks Python. */

static void *(*find_function)(const char *name);

void emulator_connect(void *(*finder)(const char *name)) { find_function = finder; }

static int not_supported(void) { return 801; }

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    void *found = find_function(name);
    *function = found ? found : (void *)not_supported;
    if (status) *status = 0;
    return 0;
}

/* Looked up as a symbol by clients that check the version before anything else. */
int cuDriverGetVersion(int *version) {
    *version = 13000;
    return 0;
}
