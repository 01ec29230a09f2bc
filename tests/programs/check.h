#include <stddef.h>

/* Fills the buffer, and pins it twice. */
void use(void *address, size_t length);
/* Whether the last second pin was a hit. */
int has_hit(void);
/* Prints what happened, and exits with 1 after a stale key. */
void finish(void);
