/* Processes of two builds of the library use one live shared pool, which is mostly full, and are killed
 * in turn. No block may be handed out twice. usage: mixed LIBRARY LIBRARY */
#define _GNU_SOURCE
#include "check.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#define CALL(name) ((__typeof__(name) *)dlsym(library, #name))

enum { WORKERS = 4, HELD = 300, KILLS = 40 };
static char job[64];
static volatile struct {
    long steps, refusals;
} *counts;

static pindown_shared *join(void *library)
{
    pindown_shared *pool;
    CHECK(library && !CALL(pindown_shared_open)(job, NULL, &pool));
    return pool;
}

static void work(const char *path, int number, unsigned seed)
{
    void *library = dlopen(path, RTLD_NOW);
    pindown_shared *pool = join(library);
    uint64_t offsets[HELD] = {0}, *words[HELD], stamp = (uint64_t)getpid() << 32;
    for (;; counts[number].steps++) {
        int index = rand_r(&seed) % HELD;
        if (offsets[index]) {
            CHECK(*words[index] == stamp + offsets[index]);
            CHECK(!CALL(pindown_shared_free)(pool, offsets[index]));
            offsets[index] = 0;
        }
        size_t size = index ? 64u << rand_r(&seed) % 5 : 64u << 10 << rand_r(&seed) % 9;
        int code = CALL(pindown_shared_allocate)(pool, size, 0, offsets + index);
        CHECK(!code || code == ENOMEM);
        if (code) {
            offsets[index] = 0, counts[number].refusals++;
            continue;
        }
        CHECK(!CALL(pindown_shared_address)(pool, offsets[index], 8, (void **)(words + index)));
        *words[index] = stamp + offsets[index];
    }
}

int main(int argc, char **argv)
{
    pid_t workers[WORKERS] = {0};
    CHECK(argc == 3);
    alarm(120);
    snprintf(job, sizeof job, "job=mixed-%d,shared_size=16m", (int)getpid());
    counts = mmap(NULL, WORKERS * sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    void *library = dlopen(argv[1], RTLD_NOW);
    pindown_shared *pool = join(library);
    for (int turn = 0; turn < KILLS + WORKERS; turn++) {
        int number = turn % WORKERS, status;
        if (workers[number]) {
            CHECK(!kill(workers[number], SIGKILL) && waitpid(workers[number], &status, 0) > 0);
            CHECK(status == SIGKILL);
        }
        if (turn >= KILLS)
            continue;
        long before = counts[number].steps;
        /* For stretches, only one of the builds has workers. */
        if (!(workers[number] = fork()))
            work(argv[1 + turn / 6 % 2], number, (unsigned)turn);
        while (counts[number].steps < before + 5000)
            CHECK(!usleep(1000) && !waitpid(workers[number], &status, WNOHANG));
    }
    CHECK(counts[0].refusals && !CALL(pindown_shared_close)(pool));
    return 0;
}
