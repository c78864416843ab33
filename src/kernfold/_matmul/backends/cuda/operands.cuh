// The arguments of the matmul, and of the kernel before it that rounds or sorts x. Absent arrays are never read.

constexpr int GROUPS = ceil_div(K, GROUP_SIZE);

struct Operands {
  const Byte* x;
  const int* index;  // Row r of the product takes this row of x.
  const Byte* codes;
  const Scale* scales;
  const Zero* zeros;
  const float* tensor_scale;
  const int *group_index, *places, *sizes, *offset;
  int count, m;
  Byte* out;
  Byte* maps;      // for TMA: two descriptors for each block
  Byte* prepared;  // x, rounded or sorted
  // Of 8-bit x: floats (X_FACTS, GROUPS, m). Of sorted codes: for each matrix, the group of each of their rows, and
  // then 1 if the groups are uneven.
  int* facts;
};

// A launch passes each on its own.
#define PARAMETERS \
  const Byte *x, const int *index, const Byte *codes, const Scale *scales, const Zero *zeros, \
      const float *tensor_scale, const int *group_index, const int *places, const int *sizes, const int *offset, \
      int count, int m, Byte *out, Byte *maps, Byte *prepared, int *facts, void *, void *
#define OPERANDS \
  {x, index, codes, scales, zeros, tensor_scale, group_index, places, sizes, offset, count, m, out, maps, prepared, facts}
