/* Registers one buffer with two cards, and lets a sender on each write into it. */
#include "connection.h"

enum { RAILS = 2, SIZE = 64 << 20 };

/* The arguments are those of the receiver, once for each card. */
int main(int argc, char **argv)
{
    struct connection peers[RAILS];
    pindown_rail rails[RAILS] = {0};
    CHECK(argc == 1 + 4 * RAILS);
    for (int rail = 0; rail < RAILS; rail++) {
        peers[rail] = connection_open(RECEIVER, 5, argv + 4 * rail);
        rails[rail].domain = peers[rail].pd;
    }

    pindown *context;
    pindown_registration *registration;
    pindown_memory_region regions[RAILS * 64];
    size_t count;
    unsigned char *buffer = aligned_alloc(4096, SIZE);
    TRY(pindown_open_rails(NULL, rails, RAILS, sizeof *rails, &context));
    TRY(pindown_register(context, buffer, SIZE, PINDOWN_REMOTE_WRITE, &registration));
    TRY(pindown_registration_regions(registration, regions, RAILS * 64, &count));
    CHECK(count <= RAILS * 64);

    /* A server would send its peers the whole list. These senders take one address at a time. */
    for (size_t index = 0; index < RAILS; index++) {
        pindown_memory_region region = regions[index];
        for (int number = 1; number <= BUFFERS * MESSAGES; number++) {
            unsigned char *place = (unsigned char *)region.start + (region.rail * 8 + number) * LENGTH;
            tell(&peers[region.rail], (uintptr_t)place);
            tell(&peers[region.rail], region.keys.rkey);
            hear(&peers[region.rail]);
            for (size_t byte = 0; byte < LENGTH; byte++)
                CHECK(place[byte] == pattern(number, byte));
        }
        printf("rail %zu: every byte arrived in a region of %zu MiB\n", region.rail, region.length >> 20);
    }
    TRY(pindown_deregister(registration));
    return pindown_close(context);
}
