// The banded N-ratio of one segment, for the CPU and the GPU alike. docs/method.md has the derivation.
//
// x is the clean segment (m tokens) and y the kept one (n tokens). A Team works on a segment together:
// one thread on a CPU, one thread block on a GPU.
#pragma once

#include "count.h"

namespace did {

// Mirrored field by field in ops/n_ratio_library.py, which allocates every array.
struct Job {
  int64_t segments;
  int64_t band_limit;
  const int64_t *clean, *clean_offsets, *kept, *kept_offsets;

  // Written by measure_segment.
  int32_t *left, *right;  // per kept token: its leftmost and rightmost possible place in x
  int32_t* previous;      // per clean token: the nearest earlier place with the same token, or -1
  int32_t* hash_slots;    // two per clean token
  int64_t* row_start;     // per gap: where its row begins in the segment's band
  int64_t* entry_ends;    // per gap: its number of entries, which the caller turns into a running total
  int64_t* band_cells;    // per segment: the size of its band, or kNotSubsequence

  // Written by fill_segment.
  int64_t workers, cells_per_worker;
  Count* bands;        // one band per worker, reused from segment to segment
  Count* suffix_rows;  // two per clean token
  int64_t *gap, *token;
  float* ratio;
};

constexpr int64_t kNotSubsequence = -1;

struct Solo {
  DID_INLINE int lane() const { return 0; }
  DID_INLINE int size() const { return 1; }
  DID_INLINE void sync() const {}
  DID_INLINE Count sum_of_earlier_lanes(Count) const { return Count{0, 0}; }
};

struct Segment {
  int64_t first_clean, first_gap;
  int m, n;
  const int64_t *x, *y;
  int32_t *left, *right, *previous;
  int64_t* row_start;

  DID_INLINE Segment(const Job& job, int64_t index)
      : first_clean(job.clean_offsets[index]),
        first_gap(job.kept_offsets[index]),
        m(static_cast<int>(job.clean_offsets[index + 1] - first_clean)),
        n(static_cast<int>(job.kept_offsets[index + 1] - first_gap)),
        x(job.clean + first_clean),
        y(job.kept + first_gap),
        left(job.left + first_gap),
        right(job.right + first_gap),
        previous(job.previous + first_clean),
        row_start(job.row_start + first_gap) {}

  // Gap i can hold the tokens of x strictly between left[i] and row_end(i).
  DID_INLINE int row_end(int i) const { return i + 1 < n ? right[i + 1] : m; }
  DID_INLINE int row_width(int i) const { return row_end(i) - left[i]; }

  // A token with only one possible place splits the segment into independent pieces.
  DID_INLINE bool starts_piece(int i) const { return left[i] == right[i]; }
  DID_INLINE int piece_end(int i) const {
    for (++i; i < n && !starts_piece(i);) ++i;
    return i;
  }
};

DID_INLINE bool match_from_left(const Segment& s) {
  if (s.x[0] != s.y[0]) return false;
  s.left[0] = 0;
  int i = 1;
  for (int j = 1; j < s.m && i < s.n; ++j) {
    s.left[i] = j;
    i += s.x[j] == s.y[i];
  }
  return i == s.n;
}

DID_INLINE void match_from_right(const Segment& s) {
  s.right[0] = 0;  // the pinned token matches only itself
  for (int i = s.n - 1, j = s.m - 1; i > 0 && j > 0; --j) {
    s.right[i] = j;
    i -= s.x[j] == s.y[i];
  }
}

// `slots` starts as all -1 and becomes an open-addressed table of each token's latest place.
DID_INLINE void link_equal_tokens(const Segment& s, int32_t* slots) {
  const uint64_t size = 2 * static_cast<uint64_t>(s.m);
  for (int j = 0; j < s.m; ++j) {
    const uint64_t hash = static_cast<uint64_t>(s.x[j]) * 0x9E3779B97F4A7C15ull >> 32;
    uint64_t slot = hash * size >> 32;
    while (slots[slot] >= 0 && s.x[slots[slot]] != s.x[j]) slot = slot + 1 < size ? slot + 1 : 0;
    s.previous[j] = slots[slot];
    slots[slot] = j;
  }
}

// Finds the band and counts each gap's distinct tokens, so that the caller can allocate exactly.
template <class Team>
DID_INLINE void measure_segment(const Team& team, const Job& job, int64_t index) {
  const Segment s(job, index);
  int32_t* slots = job.hash_slots + 2 * s.first_clean;
  for (int slot = team.lane(); slot < 2 * s.m; slot += team.size()) slots[slot] = -1;
  team.sync();

  // Three independent serial walks, which on a GPU go to three different warps.
  bool is_subsequence = false;
  if (team.lane() == 0) is_subsequence = match_from_left(s);
  if (team.lane() == team.size() / 2) match_from_right(s);
  if (team.lane() == team.size() - 1) link_equal_tokens(s, slots);
  team.sync();

  if (team.lane() == 0) {
    int64_t cells = 0;
    for (int i = 0; is_subsequence && i < s.n; ++i) {
      s.row_start[i] = cells;
      cells += s.row_width(i);
    }
    job.band_cells[index] = is_subsequence ? cells : kNotSubsequence;
  }
  team.sync();
  if (job.band_cells[index] == kNotSubsequence || job.band_cells[index] > job.band_limit) return;

  for (int i = team.lane(); i < s.n; i += team.size()) {
    const int left = s.left[i], end = s.row_end(i);
    int distinct = 0;
    for (int j = left + 1; j < end; ++j) distinct += s.previous[j] <= left;
    job.entry_ends[s.first_gap + i] = distinct;
  }
}

// Calls store(c, term(0) + ... + term(c)) for each c below `width`. Each lane takes one stretch of the row.
template <class Team, class Term, class Store>
DID_INLINE void running_sum(const Team& team, int width, Term term, Store store) {
  const int stretch = (width + team.size() - 1) / team.size();
  const int begin = team.lane() * stretch;
  const int end = begin + stretch < width ? begin + stretch : width;
  Count sum{0, 0};
  if (team.size() > 1) {
    for (int c = begin; c < end; ++c) sum = sum + term(c);
    sum = team.sum_of_earlier_lanes(sum);
  }
  for (int c = begin; c < end; ++c) store(c, sum = sum + term(c));
  team.sync();
}

// Cell c of row i becomes the number of ways y[first..i] lies in x up to place left[i] + c.
template <class Team>
DID_INLINE void count_prefixes(const Team& team, const Segment& s, int first, int end, Count* band) {
  for (int i = first; i < end; ++i) {
    const int left = s.left[i];
    Count* row = band + s.row_start[i];
    const auto ways_ending_at = [&](int c) {
      if (i == first) return Count{c == 0 ? 1.0 : 0.0, 0};
      const int j = left + c;
      return s.x[j] == s.y[i] ? band[s.row_start[i - 1] + (j - 1 - s.left[i - 1])] : Count{0, 0};
    };
    running_sum(team, s.row_width(i), ways_ending_at, [&](int c, Count ways) { row[c] = ways; });
  }
}

// Counts suffixes two rows at a time, and overwrites the mantissa of cell c in row i with the share of all
// alignments that delete x[left[i] + c + 1] into gap i. A row's last cell is left as it is.
template <class Team>
DID_INLINE void count_shares(const Team& team, const Segment& s, int first, int end, Count* band, Count* suffixes) {
  const Count total = band[s.row_start[end - 1] + s.row_width(end - 1) - 1];
  for (int i = end - 1; i >= first; --i) {
    const int left = s.left[i], last = s.row_end(i);
    Count* row = band + s.row_start[i];
    Count* after = suffixes + (i % 2) * s.m;  // after[j]: the ways y[i + 1..] lies in x[j + 1..]
    const Count* after_next = suffixes + (1 - i % 2) * s.m;
    const auto ways_starting_at = [&](int c) {
      if (i == end - 1) return Count{c == 0 ? 1.0 : 0.0, 0};
      const int j = last - c;
      return s.x[j] == s.y[i + 1] ? after_next[j] : Count{0, 0};
    };
    running_sum(team, last - left, ways_starting_at, [&](int c, Count ways) {
      const int j = last - c - 1;
      after[j] = ways;
      if (j > left) row[j - left - 1].mantissa = share_of(row[j - left - 1], ways, total);
    });
  }
}

// Hands each share down to the first equal token in the gap, which then writes the entry.
DID_INLINE void write_gap(const Job& job, const Segment& s, int i, Count* band) {
  const int left = s.left[i];
  Count* row = band + s.row_start[i];
  int64_t entry = job.entry_ends[s.first_gap + i];
  for (int j = s.row_end(i) - 1; j > left; --j) {
    const double share = row[j - left - 1].mantissa;
    if (s.previous[j] > left) {
      row[s.previous[j] - left - 1].mantissa += share;
    } else {
      job.gap[--entry] = s.first_gap + i;
      job.token[entry] = s.x[j];
      job.ratio[entry] = static_cast<float>(share);
    }
  }
}

template <class Team>
DID_INLINE void solve_piece(const Team& team, const Segment& s, int first, int end, Count* band, Count* suffixes) {
  count_prefixes(team, s, first, end, band);
  count_shares(team, s, first, end, band, suffixes);
}

// Sharing a row costs two barriers and a pass over the lanes, which only wide rows repay.
template <class Team>
DID_INLINE bool needs_whole_team(const Team& team, const Segment& s, int first, int end) {
  const int64_t cells = s.row_start[end - 1] + s.row_width(end - 1) - s.row_start[first];
  return team.size() > 1 && cells >= int64_t{32} * (end - first);
}

template <class Team>
DID_INLINE void fill_segment(const Team& team, const Job& job, int64_t index, Count* band) {
  const Segment s(job, index);
  Count* suffixes = job.suffix_rows + 2 * s.first_clean;

  // Text is nearly all small pieces, and each lane solves its own.
  for (int first = team.lane(); first < s.n; first += team.size()) {
    if (!s.starts_piece(first)) continue;
    const int end = s.piece_end(first);
    if (!needs_whole_team(team, s, first, end)) solve_piece(Solo{}, s, first, end, band, suffixes);
  }
  for (int first = 0, end = 0; team.size() > 1 && first < s.n; first = end) {
    end = s.piece_end(first);
    if (needs_whole_team(team, s, first, end)) solve_piece(team, s, first, end, band, suffixes);
  }
  team.sync();

  for (int i = team.lane(); i < s.n; i += team.size()) write_gap(job, s, i, band);
  team.sync();  // the next segment reuses the band
}

}  // namespace did
