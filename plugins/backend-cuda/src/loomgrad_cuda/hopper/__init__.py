"""Warp-specialised GEMM and flash attention for Hopper (sm_90a), with wgmma and TMA."""
