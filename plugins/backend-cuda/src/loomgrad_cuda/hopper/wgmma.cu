// Starts to add the product of 16 elements along K to a warpgroup's sums, or to overwrite them.
DEVICE void $name(float* sums, $a_type a, Descriptor b, int adds) {
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, $adds, 0;"
               " wgmma.mma_async.sync.aligned.m64n${width}k16.f32.$element.$element"
               " {$registers}, $a, $b, adds, 1, 1, $transposed;}"
               : $sums
               : "r"(adds), "l"(b), $a_operands);
}
