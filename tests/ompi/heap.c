/* An OpenSHMEM program. Each PE writes into its neighbour's heap, and prints what its own is made of. */
#include <shmem.h>
#include <stdio.h>

enum { COUNT = 1 << 16 };

int main(void)
{
    static long outbox[COUNT];
    shmem_init();
    int me = shmem_my_pe(), size = shmem_n_pes();
    long *inbox = shmem_malloc(sizeof outbox);
    for (long index = 0; index < COUNT; index++)
        outbox[index] = index * size + me;
    shmem_long_put(inbox, outbox, COUNT, (me + 1) % size);
    shmem_barrier_all();
    for (long index = 0; index < COUNT; index++)
        if (inbox[index] != index * size + (me + size - 1) % size)
            shmem_global_exit(1);

    char line[512];
    unsigned long start, end;
    for (FILE *maps = fopen("/proc/self/maps", "r"); maps && fgets(line, sizeof line, maps);)
        if (sscanf(line, "%lx-%lx", &start, &end) == 2 && start <= (unsigned long)inbox && (unsigned long)inbox < end)
            printf("arrived in %s", line);
    fflush(stdout);
    shmem_free(inbox);
    shmem_finalize();
    return 0;
}
