# The libraries that `./dev aarch64` links, which are built for 64-bit Arm.
name: blockgraph-aarch64-libraries
channels:
  - conda-forge
  - nodefaults
dependencies:
  - fmt=12.1
  - libhwy=1.3
