/* pindown's locks against the loader's and the program's own. A deadlock ends in the alarm.
 * Built with -DPLUGIN, it is a library whose constructor calls back. Its path is the argument. */
#ifdef PLUGIN
void in_constructor(void);
__attribute__((constructor)) static void start(void) { in_constructor(); }
#else
#include "check.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static pindown *context;
static const char *plugin;
static pthread_mutex_t runtime = PTHREAD_MUTEX_INITIALIZER;

/* The first miss after a file was mapped is the one that looks for a GPU's library. */
static void miss(void)
{
    pindown_lease lease;
    FILE *file = tmpfile();
    CHECK(file && mmap(NULL, LENGTH, PROT_NONE, MAP_SHARED, fileno(file), 0) != MAP_FAILED && !fclose(file));
    CHECK(!pindown_pin(context, fresh(NULL), LENGTH, 0, &lease));
    pindown_unpin(context, &lease);
}

static void open_and_close(void)
{
    pindown *other;
    CHECK(!pindown_open(NULL, &counting, &other) && !pindown_close(other));
}

static void start_child(void)
{
    pid_t child = fork();
    if (!child)
        _exit(0);
    CHECK(waitpid(child, NULL, 0) == child);
}

static void load_library(void) { CHECK(dlopen("libm.so.6", RTLD_NOW)); }

/* One thread does `inside` while it holds some lock, after another has started on `beside`. */
static void (*inside)(void), (*beside)(void);
static pthread_barrier_t is_held;

static void *neighbour(void *unused)
{
    pthread_barrier_wait(&is_held);
    beside();
    return unused;
}

void in_constructor(void)
{
    pthread_barrier_wait(&is_held);
    usleep(100000);
    inside();
}

static int in_callback(struct dl_phdr_info *object, size_t size, void *unused)
{
    (void)object, (void)size, (void)unused;
    in_constructor();
    return 1;
}

static void take_runtime(void) { pthread_mutex_lock(&runtime); }
static void give_runtime(void) { pthread_mutex_unlock(&runtime); }

static void under_the_list_of_objects(void) { dl_iterate_phdr(in_callback, NULL); }
static void under_dlopen(void) { CHECK(dlopen(plugin, RTLD_NOW)); }
static void under_the_runtimes_lock(void) { take_runtime(), in_constructor(), give_runtime(); }

#define CASE(under, inside, beside) {#inside " " #under " beside " #beside, under, inside, beside}
static const struct {
    const char *name;
    void (*under)(void), (*inside)(void), (*beside)(void);
} cases[] = {
    CASE(under_the_list_of_objects, miss, miss),
    CASE(under_the_list_of_objects, miss, start_child),
    CASE(under_the_list_of_objects, miss, load_library),
    CASE(under_the_list_of_objects, miss, open_and_close),
    CASE(under_dlopen, open_and_close, open_and_close),
    CASE(under_dlopen, open_and_close, miss),
    CASE(under_dlopen, miss, open_and_close),
    CASE(under_dlopen, miss, start_child),
    CASE(under_the_runtimes_lock, miss, start_child),
    CASE(under_the_runtimes_lock, open_and_close, start_child),
};

int main(int argc, char **argv)
{
    int failures = 0;
    plugin = argv[argc - 1];
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++) {
        int status;
        pthread_t thread;
        if (!fork()) {
            alarm(30);
            inside = cases[index].inside, beside = cases[index].beside;
            CHECK(!pthread_atfork(take_runtime, give_runtime, give_runtime) && !pindown_open(NULL, &counting, &context));
            /* With none open, the next has to start its threads again. */
            CHECK(inside == miss || beside == miss || !pindown_close(context));
            CHECK(!pthread_barrier_init(&is_held, NULL, 2) && !pthread_create(&thread, NULL, neighbour, NULL));
            cases[index].under();
            _exit(pthread_join(thread, NULL));
        }
        CHECK(wait(&status) > 0);
        if (status)
            failures++, fprintf(stderr, "failed or hung: %s\n", cases[index].name);
    }
    return failures;
}
#endif
