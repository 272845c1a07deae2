// Issues one asynchronous wgmma, with K = 16. It overwrites the accumulators unless `adds`.
DEVICE void $name(float* accumulators, $a_type a, Descriptor b, int adds) {
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, $adds, 0;"
               " wgmma.mma_async.sync.aligned.m64n${width}k16.f32.$element.$element"
               " {$registers}, $a, $b, adds, 1, 1, $transposed;}"
               : $accumulators
               : "r"(adds), "l"(b), $a_operands);
}
