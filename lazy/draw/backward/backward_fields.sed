# Turns each data member of each struct in libtorch's generated/Functions.h into a line
# BLOCKGRAPH_FIELD(struct, member).
/^struct TORCH_API /,/^};/ {
  /^struct / {
    s/^struct TORCH_API ([A-Za-z0-9_]+).*/\1/
    h
  }
  /^  using |\(/ d
  G
  s/^  [^ ][^=]* ([A-Za-z0-9_]+)( = [^;]*)?;\n(.*)/BLOCKGRAPH_FIELD(\3, \1)/p
}
