ENTRY(start)
PHDRS { image PT_LOAD; notes PT_NOTE; }
SECTIONS {
    . = 1M;
    .note : { KEEP(*(.note.pvh)) } :image :notes
    .text : { *(.text .text.*) } :image
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.data .data.* .got .got.*) }
    .bss : { *(.bss .bss.*) }
    /DISCARD/ : { *(.eh_frame*) *(.gcc_except_table*) }
}
