/* pindown as a guest in a C program: each trial does something that a program may do, in a process of
 * its own, and the program has to come to no harm. usage: guest [TRIAL...] */
#define _GNU_SOURCE
#include "check.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

static pindown *context;
static char *buffer, job[64];

static int use(const void *address, size_t length)
{
    pindown_lease lease;
    int code = pindown_pin(context, address, length, 0, &lease);
    pindown_unpin(context, &lease);
    return code;
}

static void start(void)
{
    buffer = fresh(NULL);
    CHECK(!pindown_open(NULL, &counting, &context));
}

static int in_child(void (*body)(void))
{
    int status;
    fflush(NULL);
    pid_t child = fork();
    if (!child) {
        alarm(60);
        body();
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}

/* One call or two of each kind. Each returns 0 or an errno value. */

static int open_default(void)
{
    pindown *other;
    int code = pindown_open(NULL, NULL, &other);
    return code ? code : pindown_close(other);
}

static int miss_and_unmap(void)
{
    int code = use(buffer, LENGTH);
    CHECK(!madvise(buffer, LENGTH, MADV_DONTNEED));
    return code;
}

static int deregister_cancellably(void *user, const pindown_keys *keys)
{
    pthread_testcancel();
    return counting.deregister_range(user, keys);
}

static int release_last(void)
{
    pindown *other;
    pindown_lease lease;
    pindown_region region;
    pindown_registrar registrar = counting;
    registrar.deregister_range = deregister_cancellably;
    int code = pindown_open(NULL, &registrar, &other);
    if (!code && !(code = pindown_pin_uncached(other, buffer, LENGTH, 0, &lease)))
        pindown_unpin(other, &lease);
    if (!code && !(code = pindown_region_get(other, 0, buffer, LENGTH, 0, PINDOWN_PIN_UNCACHED, &region)))
        code = pindown_region_put(other, region.id);
    CHECK(!pindown_close(other));
    return code;
}

static int pin_nothing(void)
{
    pindown_region region;
    if (pindown_region_get(context, 0, buffer, 0, 0, PINDOWN_PIN, &region) != EINVAL)
        return EIO;
    return use(buffer, 0) == EINVAL && *pindown_last_error() ? 0 : EIO;
}

static int pin_many(void)
{
    enum { COUNT = 5000 };
    static pindown_buffer buffers[COUNT];
    static pindown_lease leases[COUNT];
    for (int index = 0; index < COUNT; index++)
        buffers[index] = (pindown_buffer){buffer + index, 1, 0};
    int code = pindown_pin_batch(context, buffers, COUNT, leases);
    for (int index = 0; !code && index < COUNT; index++)
        pindown_unpin(context, leases + index);
    return code;
}

static int send_fragments(void)
{
    pindown_transfer *transfer;
    pindown_piece piece;
    int code = pindown_pipeline(context, buffer, LENGTH, 0, &transfer);
    if (!code)
        code = pindown_transfer_next(transfer, &piece, sizeof piece);
    pindown_transfer_end(transfer);
    if (!code && !(code = pindown_route(context, buffer, LENGTH, 0, &transfer)))
        pindown_transfer_end(transfer);
    return code;
}

static int allocate(void)
{
    void *block;
    int code = pindown_allocate(context, 20 << 20, "access=remote_read,numa_node=0", &block);
    return code ? code : pindown_free(context, block);
}

static int look(void)
{
    static pindown_statistics statistics;
    static char text[4096];
    int code = pindown_get_statistics(context, 0, &statistics, sizeof statistics);
    code = code ? code : pindown_fallbacks(context, text, sizeof text);
    return code ? code : pindown_flush(context);
}

static int share(void)
{
    pindown_shared *pool;
    uint64_t offset;
    int code = pindown_shared_open(job, NULL, &pool);
    if (!code && !(code = pindown_shared_allocate(pool, 100, 0, &offset)))
        code = pindown_shared_free(pool, offset);
    CHECK(!pindown_shared_close(pool));
    return code;
}

static int be_symmetric(void)
{
    pindown_symmetric *heap;
    void *block;
    int code = pindown_symmetric_open_node("symmetric_size=1m,timeout=5", 0, 0, &heap);
    if (!code && !(code = pindown_symmetric_register(heap, context)))
        code = pindown_symmetric_allocate(heap, 100, 0, &block);
    CHECK(!pindown_symmetric_close(heap));
    return code;
}

static int (*const calls[])(void) = {open_default,   miss_and_unmap, release_last, pin_nothing, pin_many,
                                     send_fragments, allocate,       look,         share,       be_symmetric};
enum { CALLS = sizeof calls / sizeof *calls };
static size_t chosen;

static void for_each_call(void (*trial)(void))
{
    for (chosen = 0; chosen < CALLS; chosen++) {
        int status = in_child(trial);
        if (status)
            fprintf(stderr, "call %zu ended with status %#x\n", chosen, status);
        CHECK(!status);
    }
}

/* Cancellation */

static int has_returned;

static void *call_while_cancelled(void *unused)
{
    pthread_cancel(pthread_self());
    has_returned = !calls[chosen]();
    pthread_testcancel();
    return unused;
}

static void cancelled(void)
{
    pthread_t thread;
    void *result;
    start();
    CHECK(!pthread_create(&thread, NULL, call_while_cancelled, NULL) && !pthread_join(thread, &result));
    CHECK(has_returned && result == PTHREAD_CANCELED && !pindown_close(context));
}

static void cancellation_waits_for_the_call(void) { for_each_call(cancelled); }

/* No memory */

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
/* How many more allocations succeed, or -1 for all. */
static _Thread_local long allowance = -1;
static int has_refused;

static int refuses(void)
{
    if (allowance)
        return allowance -= allowance > 0, 0;
    errno = ENOMEM;
    return has_refused = 1;
}

void *malloc(size_t size) { return refuses() ? NULL : __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return refuses() ? NULL : __libc_calloc(count, size); }
void *realloc(void *block, size_t size) { return refuses() ? NULL : __libc_realloc(block, size); }

static long first_refusal;

static void short_of_memory(void)
{
    /* The first call of all also installs the hooks. */
    if (chosen)
        start();
    allowance = first_refusal;
    int code = calls[chosen]();
    allowance = -1;
    CHECK(!code || code == ENOMEM);
    CHECK(!calls[chosen]() && !pindown_close(context));
    _exit(has_refused ? 0 : 77);
}

static void any_malloc_may_fail(void)
{
    for (chosen = 0; chosen < CALLS; chosen++) {
        int status = 0;
        for (first_refusal = 0; !status; first_refusal += 1 + first_refusal / 3)
            status = in_child(short_of_memory);
        if (status != 77 << 8)
            fprintf(stderr, "call %zu ended with status %#x before %ld\n", chosen, status, first_refusal);
        CHECK(status == 77 << 8);
    }
}

static void out_of_addresses(void)
{
    pindown_transfer *transfer;
    start();
    CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){1, 1}));
    for (size_t size = 1024; size; size -= 8)
        while (malloc(size))
            continue;
    for (int round = 0; round < 100; round++) {
        int code = calls[chosen]();
        CHECK(!code || code == ENOMEM);
    }
    /* Whatever the program keeps without end has to be refused in the end. */
    while (!pindown_pipeline(context, buffer, LENGTH, 0, &transfer))
        continue;
    CHECK(strstr(pindown_last_error(), "malloc"));
    _exit(0);
}

static void a_full_address_space_is_an_error(void) { for_each_call(out_of_addresses); }

/* Small stacks */

enum { STACK = 16 << 10, GUARD = 1 << 20 };
static int stack_code;

static void call_on_stack(void)
{
    if (chosen)
        start();
    stack_code = calls[chosen]() || pindown_close(context);
}

static void on_a_small_stack(void)
{
    static ucontext_t back, task;
    size_t size = getenv("TEST_STACK") ? (size_t)atol(getenv("TEST_STACK")) : STACK, unused = 0;
    char *stack = (char *)mmap(NULL, GUARD + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + GUARD;
    CHECK(!mprotect(stack, size, PROT_READ | PROT_WRITE) && !getcontext(&task));
    memset(stack, 0x5A, size);
    task.uc_stack = (stack_t){.ss_sp = stack, .ss_size = size};
    task.uc_link = &back;
    makecontext(&task, call_on_stack, 0);
    CHECK(!swapcontext(&back, &task) && !stack_code);
    while (stack[unused] == 0x5A)
        unused++;
    printf("call %zu used %zu bytes of stack\n", chosen, size - unused);
}

static void every_call_fits_16_kib(void) { for_each_call(on_a_small_stack); }

/* Threads that come and go */

static pthread_key_t key;
static long last_round;

static void call_in_destructor(void *round)
{
    void *block;
    if ((long)round < last_round) {
        pthread_setspecific(key, (char *)round + 1);
        return;
    }
    CHECK(!use(buffer, 1) && !use(buffer, 1) && !pin_nothing());
    CHECK(!pindown_allocate(context, 64, NULL, &block) && !pindown_free(context, block));
}

static void *end_at_once(void *round)
{
    pthread_setspecific(key, round);
    return NULL;
}

static void a_first_call_in_a_destructor_leaves_nothing(void)
{
    start();
    CHECK(mallopt(M_ARENA_MAX, 1) && !use(buffer, 1) && !pthread_key_create(&key, call_in_destructor));
    for (last_round = 1; last_round <= 4; last_round++) {
        size_t before = 0;
        for (int index = 0; index < 1500; index++) {
            pthread_t thread;
            before = index == 100 ? mallinfo2().uordblks : before;
            CHECK(!pthread_create(&thread, NULL, end_at_once, (void *)1) && !pthread_join(thread, NULL));
        }
        CHECK(mallinfo2().uordblks < before + 4096);
    }
    /* Threads that had kept their numbers would each have kept blocks, too. */
    pindown_statistics statistics;
    CHECK(!pindown_trim(context) && !pindown_get_statistics(context, 0, &statistics, sizeof statistics));
    CHECK(statistics.regions == 1);
}

static int ends[2];

static void say_goodbye(void)
{
    CHECK(!pindown_close(context));
    printf("handler ");
}

static void *outlive_main(void *unused)
{
    usleep(1200 * 1000);
    printf("thread ");
    return unused;
}

static void end_main_first(void)
{
    pthread_t thread;
    /* The program's threads may have names like pindown's. */
    CHECK(!pthread_setname_np(pthread_self(), "pindown-user"));
    CHECK(dup2(ends[1], 1) == 1 && !setvbuf(stdout, NULL, _IOFBF, 0));
    start();
    CHECK(!use(buffer, 1) && !atexit(say_goodbye) && !pthread_create(&thread, NULL, outlive_main, NULL));
    printf("main ");
    pthread_exit(NULL);
}

static void the_process_ends_with_the_programs_last_thread(void)
{
    char output[64] = "";
    CHECK(!pipe(ends) && !in_child(end_main_first) && read(ends[0], output, sizeof output - 1) > 0);
    CHECK(!strcmp(output, "main thread handler "));
}

#define TRIAL(name) {#name, name}

static const struct {
    const char *name;
    void (*run)(void);
} trials[] = {
    TRIAL(cancellation_waits_for_the_call),
    TRIAL(any_malloc_may_fail),
    TRIAL(a_full_address_space_is_an_error),
    TRIAL(every_call_fits_16_kib),
    TRIAL(a_first_call_in_a_destructor_leaves_nothing),
    TRIAL(the_process_ends_with_the_programs_last_thread),
};

int main(int argc, char **argv)
{
    int passed = 0, failed = 0;
    snprintf(job, sizeof job, "job=guest-%d,shared_size=1m", (int)getpid());
    for (size_t index = 0; index < sizeof trials / sizeof *trials; index++) {
        int is_chosen = argc == 1;
        for (int argument = 1; argument < argc; argument++)
            is_chosen |= !strcmp(argv[argument], trials[index].name);
        if (is_chosen) {
            int status = in_child(trials[index].run);
            printf("%s %s\n", status ? "FAILED" : "ok", trials[index].name);
            *(status ? &failed : &passed) += 1;
        }
    }
    printf("%d passed, %d failed\n", passed, failed);
    return failed || !passed;
}
