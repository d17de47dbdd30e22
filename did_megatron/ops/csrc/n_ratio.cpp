// The CPU library. It has the same two entry points as n_ratio.cu, which return an error message or null.
#include "n_ratio.h"

extern "C" const char* did_n_ratio_measure(const did::Job* job, int /*device*/, void* /*stream*/) {
  for (int64_t segment = 0; segment < job->segments; ++segment) did::measure_segment(did::Solo{}, *job, segment);
  return nullptr;
}

extern "C" const char* did_n_ratio_fill(const did::Job* job, int /*device*/, void* /*stream*/) {
  for (int64_t segment = 0; segment < job->segments; ++segment) {
    did::fill_segment(did::Solo{}, *job, segment, job->bands);
  }
  return nullptr;
}
