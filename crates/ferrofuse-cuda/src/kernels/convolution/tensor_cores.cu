// The sums of a tile on tensor cores. Each of 2 x 2 warps takes a quarter.

struct Sums {
    static constexpr int DOWN = TILE_ROWS / 32, ACROSS = TILE_COLUMNS / 32;
    Tile tiles[DOWN][2 * ACROSS] = {};

    static DEVICE int top() { return warp_index() / 2 * (TILE_ROWS / 2); }
    static DEVICE int first_column() { return warp_index() % 2 * (TILE_COLUMNS / 2); }

    DEVICE void add(const Left::Slice& left, const Right::Slice& right, i32) {
        const auto& rows = (const SharedTile<Left::HEIGHT, Left::WIDTH>&)left;
        const auto& columns = (const SharedTile<Right::HEIGHT, Right::WIDTH>&)right;
        UNROLL for (int step = 0; step < SLICE; step += 16) {
            Words a[DOWN], b[ACROSS];
            UNROLL for (int m = 0; m < DOWN; m++) {
                const int row = top() + 16 * m;
                a[m] = Left::IS_DEPTH_MAJOR ? rows.a(row, step) : rows.a_transposed(step, row);
            }
            UNROLL for (int n = 0; n < ACROSS; n++) {
                const int column = first_column() + 16 * n;
                b[n] = Right::IS_DEPTH_MAJOR ? columns.b_transposed(column, step) : columns.b(step, column);
            }
            UNROLL for (int n = 0; n < ACROSS; n++) {
                UNROLL for (int m = 0; m < DOWN; m++) mma_block(&tiles[m][2 * n], a[m], b[n]);
            }
        }
    }

    DEVICE void end() {}
    DEVICE f32& operator[](int n) { return tiles[n / (8 * ACROSS)][n / 4 % (2 * ACROSS)][n % 4]; }

    DEVICE void write(Results& to) {
        UNROLL for (int n = 0; n < ACCUMULATORS; n += 2) {
            const int row = top() + n / (8 * ACROSS) * 16 + n % 4 / 2 * 8 + fragment_row();
            const int column = first_column() + n / 4 % (2 * ACROSS) * 8 + fragment_column();
            *(u32*)&to.at[row][column] = narrow2<T>((*this)[n], (*this)[n + 1]);
        }
    }
};
