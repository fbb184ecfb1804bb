# What a user of the conda package has. `./dev consumers` fills in the channel.
name: blockgraph-consumer
channels:
  - CHANNEL
  - conda-forge
  - nodefaults
dependencies:
  - blockgraph
  - libtorch=*=cpu*
  - gxx_linux-64=15.3
  - meson=1.12
  - ninja=1.13
  - cmake=4
  - pkg-config=0.29
