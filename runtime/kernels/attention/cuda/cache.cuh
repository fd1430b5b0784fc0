// A warp's tile of a paged cache: 16 tokens by some columns of one head, as the tensor cores' left operand.
//
// The cache cannot be repacked, so the columns are taken in the order in which their bytes decode most cheaply, and the
// query and the result follow that order. A scale that spans the columns is left to the scores or the weights.

#pragma once

#include "kernels/gemm/prepared/pairs.cuh"

namespace qg {

constexpr u32 tile_tokens = 16;

// The strides are in bytes.
struct CacheArray {
  const u8* start;
  u32 block, slot, head;

  QG_FN const u8* at(u32 own_block, u32 own_slot, u32 own_head) const { return start + u64(own_block) * block + u64(own_slot) * slot + u64(own_head) * head; }
};

// Where a token lies. One that is not the sequence's, or whose block the cache lacks, reads as zero.
struct Place {
  u32 block, slot;
  bool is_live;
};

// A field's values lie `Step` bytes apart from `Offset`, one for each so many `Columns`, or with 0 for all.
template <int Array, int Offset, int Step, int Size, int Bits, int Columns, bool Static>
struct CachedField {
  static QG_FN u32 load(const CacheArray* arrays, Place place, u32 head, u32 column) {
    const u8* row = Static ? arrays[Array].at(0, 0, head) : arrays[Array].at(place.block, place.slot, head);
    return reinterpret_cast<const Unit<Size>*>(row + Offset + (Columns ? column / larger(1, Columns) * Step : 0))->at[0];
  }

  static QG_FN u32 bits_of(u32 loaded) { return loaded & ones(Bits); }
};

// Kinds of codes, beside those of the matmul. A plain cache's words are pairs already.
struct PlainPairs {
  static constexpr int table_bytes = 0;
  using Group = qg::Group<1>;

  static QG_FN u32 pair(u32 word, int, int, int, const Group&, const u8*) { return word; }
};

// 8-bit floats that have NaN, which bit tricks would lose.
template <class Format, class Facts>
struct Fp8Pairs : FloatPairs<Format, Facts> {
  static QG_FN u32 pair(u32 word, int, int high, int row, const Group<1>& group, const u8*) {
    using Code = typename Facts::Code;
    u32 pair;
    if constexpr (Code::is_e5m2) pair = word << 8 * !high & 0xff00ff00;
    else if constexpr (Code::in_hardware) pair = hw::e4m3x2_to_f16x2(__byte_perm(word, 0, 0x3120) >> 16 * high);
    else pair = hw::to_f16x2(Code::decode(word >> 8 * high & 0xff), Code::decode(word >> (16 + 8 * high) & 0xff));
    if constexpr (Format::is_bf16) pair = Format::cast_pair(hw::from_f16(pair), hw::from_f16(pair >> 16));
    return Facts::scaled ? Fp8Pairs::times(pair, Fp8Pairs::of_row(group.at[0], row)) : pair;
  }
};

// Keys have a token in each row of the operand. Values are `Transposed`, with two tokens in each pair.
template <class Traits, bool Transposed, class... Fields>
struct CacheTile : Traits {
  using Kind = typename Traits::Kind;
  using Group = typename Kind::Group;
  static constexpr int bits = Traits::bits, width = Traits::width, steps = width / 16;
  static constexpr int vectors = width * bits / 128, pitch = 16 * (vectors | 1), code_bytes = tile_tokens * pitch;
  static constexpr int vector_columns = 128 / bits, in_byte = larger(1, 8 / bits), word_pairs = 16 / bits;
  static constexpr int groups = width / Traits::group, own_groups = (groups + 1) / 2, group_words = sizeof(Group) / 4;
  static constexpr int term_bytes = Traits::words ? 2 * tile_tokens * groups * group_words : 0;

  // The column that pair `p` of a thread's row of keys has in its half `i`. Two pairs make a step.
  static QG_FN u32 key_column(int p, int i) {
    const u32 first = p / word_pairs * vector_columns + threadIdx.x % 4 * (32 / bits);
    return first + (bits == 16 ? i : (p % word_pairs / in_byte + 2 * i) * in_byte + p % in_byte);
  }

  // That of a thread's pair `p` of values.
  static QG_FN u32 value_column(int p) { return p / word_pairs * vector_columns + threadIdx.x % 32 / 4 * word_pairs + p % word_pairs; }

  // Lane `token` and the one 16 after it share out that token's groups.
  static QG_FN u32 own_group(int i) { return groups == 1 ? 0 : ::min(threadIdx.x % 32 / 16 * own_groups + i, u32(groups - 1)); }

  struct Loaded { u32 bits[own_groups][larger(1, sizeof...(Fields))]; };

  template <class PlaceOf>
  static QG_FN void copy(const CacheArray* arrays, u32 head, u32 column, u32 to, PlaceOf place_of) {
    QG_UNROLL for (u32 first = 0; first < tile_tokens * vectors; first += 32) {
      const u32 i = first + threadIdx.x % 32, token = i / vectors, byte = i % vectors * 16;
      const Place place = place_of(token % tile_tokens);
      const u8* from = arrays[Traits::array].at(place.block, place.slot, head) + Traits::offset + column * bits / 8 + byte;
      if (first + 32 <= tile_tokens * vectors || token < tile_tokens) ampere::copy_vector<128>(from, to + token * pitch + byte, place.is_live ? 16 : 0);
    }
  }

  static QG_FN Loaded load_fields(const CacheArray* arrays, Place place, u32 head, u32 column) {
    Loaded loaded;
    QG_UNROLL for (int i = 0; i < own_groups; ++i) {
      int field = 0;
      ((loaded.bits[i][field++] = Fields::load(arrays, place, head, column + own_group(i) * Traits::group)), ...);
    }
    return loaded;
  }

  struct AllTerms { Terms group; float row_scale; };

  // What the scheme's generated code takes.
  struct Context {
    const u32* loaded;

    template <int F> QG_FN auto field() const { return one(At<F, List<Fields...>>::bits_of(loaded[F])); }
    template <class... T> QG_FN AllTerms terms(const T&... each) const { return of(each(0)...); }
    static QG_FN AllTerms of(float scale, float offset, float shift, float choice, float row) { return {{scale, offset, shift, choice}, row}; }
  };

  // Leaves the groups' terms at `to` for the whole warp, and gives what this lane's token is still to be multiplied by.
  static QG_FN float share_terms(const u32 (&loaded)[own_groups][larger(1, sizeof...(Fields))], bool is_live, u8* to) {
    if constexpr (bits == 16) return 1.0f;
    else {
      Terms terms[own_groups];
      float factor;
      QG_UNROLL for (int i = 0; i < own_groups; ++i) {
        const AllTerms all = Traits::Scheme::terms(Context{loaded[i]});
        terms[i] = all.group, factor = Traits::spans ? all.row_scale * all.group.scale : all.row_scale;
        if (Traits::spans) terms[i].scale = 1.0f;
      }
      const u32 token = threadIdx.x % 16, place = Transposed ? token : token % 8 * 2 + token / 8;
      QG_UNROLL for (int i = 0; i < own_groups * (term_bytes > 0); i += 2) {
        const Group both = Kind::group({terms[i], terms[smaller(i + 1, own_groups - 1)]}, {two_to(Traits::lift), two_to(Traits::lift)});
        QG_UNROLL for (int j = 0; j < group_words * smaller(2, own_groups - i); ++j) {
          const int word = j % group_words, half = j / group_words;
          if (Traits::words >> word & 1) reinterpret_cast<u16*>(to)[(word * groups + own_group(i + half)) * tile_tokens + place] = (is_live ? both.at[word] : 0) >> 16 * half;
        }
      }
      return is_live ? factor : 0.0f;
    }
  }

  // For the columns from `first` plus `own`, of which only the latter depends on the lane.
  static QG_FN Group group_at(const u8* terms, int first, u32 own, u32 pair) {
    Group found;
    const u32 group = first / Traits::group + (Traits::group < vector_columns ? own / Traits::group : 0);
    QG_UNROLL for (int word = 0; word < group_words; ++word) {
      if (Traits::words >> word & 1) found.at[word] = reinterpret_cast<const u32*>(terms)[(word * groups + group) * (tile_tokens / 2) + pair];
    }
    return found;
  }

  // Gives each step's operand to `use`, along with its number.
  template <class Use>
  static QG_FN void decode(const u8* codes, const u8* terms, const u8* table, Use use) {
    const u32 lane = threadIdx.x % 32;
    QG_UNROLL for (int first = 0; first < vectors; first += 2) {
      u32 words[4], left[4];  // tokens 0 to 7 and 8 to 15 of two vectors
      ampere::load_matrices<Transposed>(words, codes + lane % 16 * pitch + 16 * (first + (first + 1 < vectors ? lane / 16 : 0)));
      QG_UNROLL for (int i = 0; i < word_pairs * smaller(2, vectors - first); ++i) {
        const int vector = first + i / word_pairs, p = vector * word_pairs + i % word_pairs;
        QG_UNROLL for (int half = 0; half < 2; ++half) {
          const Group group = Transposed ? group_at(terms, vector * vector_columns, lane / 4 * word_pairs, 4 * half + lane % 4)
                                         : group_at(terms, vector * vector_columns, lane % 4 * (32 / bits), lane / 4);
          const u32 word = words[i / word_pairs * 2 + half] ^ Traits::flipped;
          left[Transposed ? 2 * half + p % 2 : p % 2 * 2 + half] = Kind::pair(word, p % in_byte * bits, p % word_pairs / in_byte, Transposed ? each_own : half, group, table);
        }
        if (p % 2) use(p / 2, left);
      }
    }
  }
};

}  // namespace qg
