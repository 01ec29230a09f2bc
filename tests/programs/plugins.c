/* Loads a library of shapes.c once a buffer is cached. The second argument says what else befalls it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "check.h"

enum { LENGTH = 1 << 16 };
static _Atomic int is_over;

static void *load_again_and_again(void *name)
{
    for (int round = 0; round < 1000; round++) {
        void *library = dlopen(name, RTLD_NOW);
        usleep(round % 5 * 100);
        dlclose(library);
    }
    is_over = 1;
    return NULL;
}

int main(int argc, char **argv)
{
    const char *trouble = argc > 2 ? argv[2] : "";
    char *buffer = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    use(buffer, LENGTH);
    pthread_t thread;
    if (!strcmp(trouble, "reloaded") && !pthread_create(&thread, NULL, load_again_and_again, argv[1]))
        while (!is_over)
            use(buffer, LENGTH);

    void (*release)(void *, size_t) = (void (*)(void *, size_t))dlsym(dlopen(argv[1], RTLD_NOW), "release");
    if (!strcmp(trouble, "deleted"))
        unlink(argv[1]);
    struct rlimit limit;
    if (!strcmp(trouble, "no-descriptors") && !getrlimit(RLIMIT_NOFILE, &limit)) {
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max});
        use(buffer, LENGTH);
        setrlimit(RLIMIT_NOFILE, &limit);
    }
    for (int round = 0; round < 50; round++) {
        use(buffer, LENGTH);
        if (round == 10 && !strcmp(trouble, "trimmed"))
            madvise((void *)((uintptr_t)release & -4096), 4096, MADV_DONTNEED);
        /* After this, all code is surveyed again. */
        if (round == 20)
            dlclose(dlopen("libm.so.6", RTLD_NOW));
        usleep(1000);
        use(buffer, LENGTH);
        release(buffer, LENGTH);
    }
    finish();
}
