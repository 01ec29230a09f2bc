/* The library, loaded with dlopen and closed again while its hooks and a thread's state remain. */
#include "check.h"

#include <dlfcn.h>

#define CALL(name) (__extension__(__typeof__(&name)) dlsym(library, #name))

int main(int argc, char **argv)
{
    char *buffer = fresh(NULL);
    for (uint64_t round = 0; round < 4; round++) {
        void *library = dlopen(argv[argc - 1], RTLD_NOW);
        pindown *context;
        pindown_lease lease;
        CHECK(library && !CALL(pindown_open)(round % 2 ? "monitor=hooks" : NULL, &counting, &context));
        for (uint64_t use = 0; use < 4; use++) {
            CHECK(!CALL(pindown_pin)(context, buffer, LENGTH, 0, &lease));
            CHECK(lease.keys.lkey == 1 + 2 * round + use / 2);
            CALL(pindown_unpin)(context, &lease);
            if (use % 2)
                fresh(buffer);
        }
        CHECK(!CALL(pindown_close)(context) && !dlclose(library));
        fresh(buffer);
    }
    return 0;
}
