/* The library loads beside a process's own libibverbs, and where none is usable.
 * usage: own_libraries LIBPINDOWN missing, or own_libraries LIBPINDOWN LIBIBVERBS with a device. */
#define _GNU_SOURCE
#include "check.h"

#include <dlfcn.h>

#define FUNCTION(name) ((__typeof__(name) *)dlsym(library, #name))

/* How many mappings have `name` in their path. */
static int mappings_of(const char *name)
{
    char line[1024];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        count += strstr(line, name) != NULL;
    fclose(maps);
    return count;
}

int main(int argc, char **argv)
{
    pindown *context;
    pindown_symmetric *heap;
    pindown_lease lease;
    CHECK(argc == 3);
    void *library = dlopen(argv[1], RTLD_NOW);
    CHECK(library && !FUNCTION(pindown_open)(NULL, &counting, &context));
    CHECK(!mappings_of("/libibverbs") && !mappings_of("/libpmix") && !mappings_of("/libfabric"));
    if (strcmp(argv[2], "missing")) {
        CHECK(dlopen(argv[2], RTLD_NOW) && !FUNCTION(pindown_open)("backend=verbs", NULL, &context));
        CHECK(!FUNCTION(pindown_pin)(context, fresh(NULL), LENGTH, 0, &lease));
        CHECK(mappings_of("/libibverbs") && !mappings_of("-linux-gnu/libibverbs"));
        return 0;
    }
    setenv("PMIX_NAMESPACE", "job", 1);
    const char *(*last_error)(void) = FUNCTION(pindown_last_error);
    CHECK(FUNCTION(pindown_open_verbs)(NULL, (struct ibv_pd *)&lease, &context) == ENOTSUP && strstr(last_error(), "install rdma-core"));
    CHECK(FUNCTION(pindown_open)("backend=libfabric", NULL, &context) == ENOTSUP && strstr(last_error(), "install libfabric"));
    CHECK(FUNCTION(pindown_symmetric_open_pmix)(NULL, &heap) == ENOTSUP && strstr(last_error(), "libpmix2"));
    return 0;
}
