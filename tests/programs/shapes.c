/* Libraries that drop pages with a call of their own, in a shape that could hide it. SHAPE picks one. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>

void release(void *address, size_t length);

volatile int choice = 2, dropping = MADV_DONTNEED, counts[8];

static inline __attribute__((always_inline, unused)) void enter(long number, void *address, size_t length, long advice)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(address), "S"(length), "d"(advice) : "rcx", "r11", "memory");
}

static __attribute__((cold, noinline, unused)) void seldom(void) { counts[0]++; }

#define FUNCTION(name, code) ".globl " name "\n" name ": .cfi_startproc\n" code "\n.cfi_endproc\n"
#define DISCARD "mov $4, %edx; mov $28, %eax;"

#if SHAPE == 1 /* The advice comes from the part of the function that the compiler has moved away. */
void release(void *address, size_t length)
{
    enter(SYS_madvise, address, length, choice ? (seldom(), MADV_DONTNEED) : MADV_WILLNEED);
}
#elif SHAPE == 2 /* So does the number. */
void release(void *address, size_t length)
{
    enter(choice ? (seldom(), SYS_madvise) : SYS_getpid, address, length, MADV_DONTNEED);
}
#elif SHAPE == 3 /* A table of jumps leads past the harmless advice. */
void release(void *address, size_t length)
{
    int advice = dropping;
    switch (choice) {
    case 0: counts[0]++; break;
    case 1: advice = MADV_WILLNEED, counts[1]++; __attribute__((fallthrough));
    case 2: enter(SYS_madvise, address, length, advice); break;
    case 3: counts[3]--; break;
    case 4: counts[4] = 1; break;
    case 5: counts[5] *= 3; break;
    }
}
#elif SHAPE == 4 /* Two wrappers share their end. */
__asm__(FUNCTION("release", DISCARD "jmp 1f") FUNCTION("harmless", "mov $39, %eax; 1: syscall; ret"));
#elif SHAPE == 5 /* Data follows the call. */
__asm__(FUNCTION("release", DISCARD "syscall; test %eax, %eax; jz 1f; .fill 20, 1, 6; 1: ret") ".fill 64, 1, 0x90");
#elif SHAPE == 6 /* The code is writable, and is written. */
__asm__(".section .both, \"awx\"\n" FUNCTION("release", DISCARD "syscall; incl 1f(%rip); ret") "1: .long 0; .text");
#elif SHAPE == 7 /* Variables lie over the list of sections, which matters once the file is deleted. */
char variables[4096];
static __attribute__((constructor)) void fill(void) { __builtin_memset(variables, 4, sizeof variables); }
void release(void *address, size_t length) { enter(SYS_madvise, address, length, MADV_DONTNEED); }
#elif SHAPE == 8 /* A thread unmaps the stack that it is on. */
enum { STACK = 1 << 18 };
static void *stack;
static void end(void) { __asm__ volatile("mov $11, %%eax; syscall; mov $60, %%eax; syscall" : : "D"(stack), "S"(STACK) : "rax"); }
static void *run(void *unused)
{
    static ucontext_t context;
    getcontext(&context);
    stack = mmap(unused, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK};
    makecontext(&context, end, 0);
    return setcontext(&context), NULL;
}
void release(void *address, size_t length)
{
    pthread_t thread;
    pthread_create(&thread, NULL, run, NULL);
    pthread_join(thread, NULL);
    madvise(address, length, MADV_DONTNEED);
}
#endif
