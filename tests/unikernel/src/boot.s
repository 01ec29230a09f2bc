# From the PVH entry, in 32-bit mode without paging, to `main` in long mode.

.section .note.pvh, "a", @note
.balign 4
    .long 4, 4, 18
    .asciz "Xen"
    .long start

.section .bss.boot, "aw", @nobits
.balign 4096
tables: .skip 3 * 4096
    .skip 1024 * 1024
stack_top:

.section .rodata.boot, "a"
.balign 8
gdt:
    .quad 0, 0x00AF9A000000FFFF
gdt_pointer:
    .word 15
    .long gdt

.section .text.boot, "ax"
.code32
.global start
start:
    # The first GiB maps to itself, in pages of 2 MiB.
    movl $tables + 4096 + 3, tables
    movl $tables + 8192 + 3, tables + 4096
    movl $tables + 8192, %edi
    movl $0x83, %eax
1:  movl %eax, (%edi)
    addl $8, %edi
    addl $0x200000, %eax
    cmpl $tables + 3 * 4096, %edi
    jne 1b
    movl $tables, %eax
    movl %eax, %cr3
    # Physical address extension and SSE, then long mode, then paging.
    movl $0x620, %eax
    movl %eax, %cr4
    movl $0xC0000080, %ecx
    rdmsr
    orl $0x100, %eax
    wrmsr
    movl $0x80000023, %eax
    movl %eax, %cr0
    lgdt gdt_pointer
    ljmp $8, $2f
.code64
2:  movl $stack_top, %esp
    call main

# What the host target's `core` expects of a C library and an unwinder.
.global memcpy, memmove, memset, memcmp, bcmp, rust_eh_personality, _Unwind_Resume
memmove:
    cmpq %rsi, %rdi
    jbe memcpy
    movq %rdi, %rax
    movq %rdx, %rcx
    leaq -1(%rdi, %rdx), %rdi
    leaq -1(%rsi, %rdx), %rsi
    std
    rep movsb
    cld
    ret
memcpy:
    movq %rdi, %rax
    movq %rdx, %rcx
    rep movsb
    ret
memset:
    movl %esi, %eax
    movq %rdi, %rsi
    movq %rdx, %rcx
    rep stosb
    movq %rsi, %rax
    ret
bcmp:
memcmp:
    movq %rdx, %rcx
    xorl %eax, %eax
    repe cmpsb
    je 3f
    movzbl -1(%rdi), %eax
    movzbl -1(%rsi), %ecx
    subl %ecx, %eax
3:  ret
rust_eh_personality:
_Unwind_Resume:
    ud2
