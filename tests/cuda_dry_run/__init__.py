"""A dry run of our worker on vLLM's real CUDA platform, as rank 0 on a machine of eight H100s that is not there.

Tensors on the GPU are meta tensors, so models have their real widths and nothing is computed. The wheel's libraries
are loaded, so torch checks each call against their schemas, and Triton specialises each launch as it would for sm_90.
It cannot show numbers, speed, or a limit that a kernel checks only in C++. It changes its process for good.
"""
