# The tools of `./dev aarch64`, which run on this machine.
name: blockgraph-aarch64
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_impl_linux-aarch64=15
  - sysroot_linux-aarch64=2.28
  - qemu-execve-aarch64=10
  - pip
