// The layout of shared memory, and how the copying warps fill a stage of it.

constexpr int TEAM_WARPS = WARPS / TEAMS, SLICES = COLUMNS / 16 / TEAM_WARPS;
constexpr int CONSUMERS = 32 * WARPS, PRODUCERS = 32 * COPYING_WARPS;
constexpr int DEPTH = TEAMS * TEAM_DEPTH, STEPS = ceil_div(K, DEPTH), RUNS = DEPTH / RUN, TEAM_RUNS = RUNS / TEAMS;
constexpr int X_SIZE = IS_ROUNDED ? 1 : 2, DEEP = 32 / X_SIZE;  // One wgmma is so deep.
// For each run and row, a stage has the sum of x if there are zero points, and then the scale of 8-bit x.
constexpr int X_SUMS = SCALES_SUMS && ELEMENT == INTEGER, X_FACTS = X_SUMS + IS_ROUNDED;
constexpr int CODE_ROWS = DEPTH * BITS / 8, WORDS = CODE_ROWS / TEAMS / 8, SUMS = ROWS / 2;

// Both matrices lie in panels of at most 128 bytes a row, with TMA's swizzle. So eight rows lie in different banks.
template <int HEIGHT, int WIDTH> struct Panels {
  static constexpr int PITCH = WIDTH < 128 ? WIDTH : 128, PIECES = PITCH / 16, BYTES = HEIGHT * PITCH;

  // The offset of a row's piece of 16 bytes, or of that of a constant number of rows further on.
  INLINED static unsigned at(unsigned row, unsigned piece, int more = 0) {
    const unsigned plain = (row + more % 8) * PITCH + piece % PIECES * 16;
    return piece / PIECES * BYTES + (plain ^ plain >> 3 & PITCH - 16) + more / 8 * 8 * PITCH;
  }
};
typedef Panels<ROWS, DEPTH * X_SIZE> XPanels;
typedef Panels<CODE_ROWS, SPAN> CodePanels;

// Where the parts of a stage start. x comes first.
constexpr int CODES = ROWS * DEPTH * X_SIZE, SCALES = CODES + CODE_ROWS * SPAN;
constexpr int ZEROS = SCALES + RUNS * COLUMNS * sizeof(Scale);
constexpr int FACTS = ZEROS + (ELEMENT == INTEGER) * RUNS * COLUMNS * sizeof(Zero);
static_assert(FACTS + X_FACTS * RUNS * ROWS * 4 <= STAGE_BYTES);
constexpr int TABLE = SHARED_BYTES - TABLE_BYTES, PLAN = TABLE - (sizeof(Plan) + 15) / 16 * 16;
constexpr int BARRIERS = PLAN - 32 * STAGES;
// The sums of teams and splits meet in patches of 8 rows and 16 columns, which the splits own in turn. Without room of
// their own, they take that of the stages.
constexpr int PATCHES = ROWS / 8 * COLUMNS / 16, ADDENDS = SPLITS * TEAMS;
constexpr int PARTIALS = HAS_ROOM ? STAGES * STAGE_BYTES : 0;
static_assert(STAGES * STAGE_BYTES <= BARRIERS);
static_assert(ADDENDS == 1 || PARTIALS + ceil_div(PATCHES, SPLITS) * ADDENDS * 512 <= BARRIERS);

// Without the copying warps' registers, the others would wait for theirs for ever.
static_assert(!IS_LARGE || (WARPS == 8 && COPYING_WARPS == 4 && !SUMMING_WARPS));

constexpr long long LENGTH = K * BITS / 8, X_PITCH = K * X_SIZE;
// A kernel that prepares x has gathered its rows too. TMA cannot gather.
constexpr bool IS_PREPARED = IS_ROUNDED || IS_SORTED, GATHERS = IS_INDEXED && !IS_PREPARED;
constexpr bool X_BY_TMA = BY_TMA && !GATHERS;

struct Ring {
  unsigned base, at = 0, parity = 0;

  INLINED unsigned stage() const { return base + at * STAGE_BYTES; }
  INLINED Barrier full() const { return {base + BARRIERS + 32 * at}; }
  INLINED Barrier empty() const { return {base + BARRIERS + 32 * at + 8}; }
  INLINED Barrier summed() const { return {base + BARRIERS + 32 * at + 16}; }
  INLINED Barrier received() const { return {base + BARRIERS + 24}; }
  INLINED void advance() {
    if (++at == STAGES) at = 0, parity ^= 1;
  }
};

// The producers share out HEIGHT rows of WIDTH pieces, of which the first USED count. A thread keeps its piece wherever
// it can, so that the addresses of its rows differ by constants.
template <int HEIGHT, int WIDTH, int USED = WIDTH, typename Copy> INLINED void for_each_piece(Copy copy) {
  constexpr int DOWN = ceil_div(PRODUCERS, WIDTH);
  const unsigned thread = (threadIdx.x - CONSUMERS) % PRODUCERS;
  static_assert(USED == WIDTH || WIDTH <= PRODUCERS);
  if (thread % WIDTH >= USED) return;
  UNROLLED(pass, ceil_div(HEIGHT, DOWN)) UNROLLED(part, ceil_div(WIDTH, PRODUCERS)) {
    const int row = thread / WIDTH + pass * DOWN;
    if ((pass + 1) * DOWN <= HEIGHT || row < HEIGHT)
      copy(thread / WIDTH, pass * DOWN, thread % WIDTH + part * PRODUCERS);
  }
}

template <typename T> INLINED void copy_groups(unsigned target, const T* array, const Tile& tile, unsigned step) {
  constexpr int EACH = 16 / sizeof(T);
  for_each_piece<RUNS, SPAN / EACH, COLUMNS / EACH>([&](int own, int more, int piece) {
    const int run = own + more, group = min((step * DEPTH + run * RUN) / GROUP_SIZE, GROUPS - 1);
    const T* const source = array + (long long)tile.matrix * GROUPS * N + min(tile.column + piece * EACH, N - EACH);
    start_copy(target + run * COLUMNS * sizeof(T) + 16 * piece, source + (long long)group * N, true);
  });
}

// Rows and columns past the end reach only results that are not stored. Past the end of K, both factors are 0.
INLINED void copy_codes(unsigned stage, const Operands& in, const Tile& tile, int step) {
  for_each_piece<CODE_ROWS, SPAN / 16, COLUMNS / 16>([&](int own, int more, int piece) {
    const Byte* const source = in.codes + (tile.matrix * LENGTH + own) * N + min(tile.column + 16 * piece, N - 16);
    start_copy(stage + CODES + CodePanels::at(own, piece, more),
               source + (long long)step * CODE_ROWS * N + (long long)more * N,
               K % DEPTH == 0 || step * CODE_ROWS + own < int(LENGTH) - more);
  });
}

INLINED void copy_x(unsigned stage, const Operands& in, const Tile& tile, int step) {
  for_each_piece<ROWS, DEPTH * X_SIZE / 16>([&](int own, int more, int piece) {
    const int byte = step * DEPTH * X_SIZE + 16 * piece, row = tile.top + own;
    const bool is_own = more < tile.end - row;
    const Byte* const source = GATHERS ? in.x + (is_own ? __ldg(in.index + row + more) : 0) * X_PITCH + byte
                                       : in.x + row * X_PITCH + byte + more * X_PITCH;
    if (is_own) start_copy(stage + XPanels::at(own, piece, more), source, K % DEPTH == 0 || byte < X_PITCH);
  });
}

// The same by TMA, which takes less from the other warps. Making its descriptors first would slow a short call.
INLINED void describe_matrices(unsigned spare, const Operands& in) {
  if (X_BY_TMA) describe<XPanels::PITCH, ROWS>(in.maps, spare, in.x, X_PITCH, in.m, 1);
  describe<CodePanels::PITCH, CODE_ROWS>(in.maps + 128, spare + 128, in.codes, N, LENGTH, MATRICES ? MATRICES : 1);
  if (X_BY_TMA) acquire_descriptor(in.maps);
  acquire_descriptor(in.maps + 128);
}

INLINED void copy_boxes(const Ring& ring, const Operands& in, const Tile& tile, int step) {
  const Barrier full = ring.full();
  full.arrive_and_expect(X_BY_TMA ? SCALES : SCALES - CODES);
  UNROLLED(at, COLUMNS / CodePanels::PITCH)
    start_box_copy(ring.stage() + CODES + at * CodePanels::BYTES, in.maps + 128, full, tile.column + 128 * at,
                   step * CODE_ROWS, tile.matrix);
  UNROLLED(at, X_BY_TMA * DEPTH * X_SIZE / 128)
    start_box_copy(ring.stage() + at * XPanels::BYTES, in.maps, full, step * DEPTH * X_SIZE + 128 * at, tile.top, 0);
}

INLINED void copy_step(const Ring& ring, const Operands& in, const Tile& tile, int step) {
  const unsigned stage = ring.stage();
  if (!BY_TMA) copy_codes(stage, in, tile, step);
  copy_groups(stage + SCALES, in.scales, tile, step);
  if (ELEMENT == INTEGER) copy_groups(stage + ZEROS, in.zeros, tile, step);
  if (IS_PREPARED) await_earlier_launch();
  if (BY_TMA && threadIdx.x == CONSUMERS) copy_boxes(ring, in, tile, step);
  if (!X_BY_TMA) copy_x(stage, in, tile, step);
  for_each_piece<IS_ROUNDED * X_FACTS * RUNS, ROWS>([&](int own, int more, int row) {
    const int line = own + more, k = step * DEPTH + line % RUNS * RUN;
    const int* const source = in.facts + (long long)(line / RUNS * GROUPS + k / GROUP_SIZE) * in.m + tile.top + row;
    // A group's sum counts only in its last run.
    const bool is_last = k + RUN >= K || (k + RUN) % GROUP_SIZE == 0;
    const bool is_read = row < tile.end - tile.top && k < K && (line >= X_SUMS * RUNS || is_last);
    start_word_copy(stage + FACTS + 4 * (line * ROWS + row), source, is_read);
  });
}
