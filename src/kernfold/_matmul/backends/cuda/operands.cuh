// The matmul, and the kernel before it that rounds or sorts x, have the PARAMETERS of `launches.py`.
//
// Row r of the product takes row index[r] of x. `maps` has two descriptors of TMA for each block, and `prepared` is x,
// rounded or sorted. The `facts` of 8-bit x are floats (X_FACTS, GROUPS, m). Those of sorted codes are K + 1 integers
// for each matrix, of which the last is 1 if its groups are uneven. The others are then the groups of the codes' rows.

ABSENT  // Those are null, and never read.

constexpr int GROUPS = ceil_div(K, GROUP_SIZE);

// Those that the matmul's parts read, with the x and the descriptors that this block takes.
struct Operands {
  const Byte* x;
  const int* index;
  const Byte* codes;
  const Scale* scales;
  const Zero* zeros;
  const float* tensor_scale;
  const int* facts;
  int m;
  Byte *out, *maps;
};
