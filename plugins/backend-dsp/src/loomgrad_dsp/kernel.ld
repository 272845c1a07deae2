/* A kernel is one block of code and constants that starts with `entry`, and runs at any address
   that is a multiple of 4,096. */
ENTRY(entry)
SECTIONS {
  .text 0 : { *(.text.entry) *(.text .text.* .rodata .rodata.*) }
  .unloadable : { *(.data .data.* .bss .bss.* .sdata* .sbss* .got .got.plt) }
  .rela.dyn : { *(.rela.*) }
  /DISCARD/ : { *(.dynamic .dynsym .dynstr .hash .gnu.hash .interp .eh_frame) }
}
ASSERT(SIZEOF(.unloadable) + SIZEOF(.rela.dyn) == 0, "a kernel may have no variables or relocations")
