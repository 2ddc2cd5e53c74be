#pragma once

// One sequence in the schedule of serving_schedule.cu. Each `first` is the sum over the entries before it.
struct ServingEntry {
  int sequence, splits, first_item;
  int first_partial;  // among the rows of the partial results
  int first_merged;   // among the rows that those are merged into
};
