// Where the scale is applied, which the forward and the backward decide alike.
#pragma once
#include "generated.cuh"

// Where a tile needs no arithmetic but the scale, that is left to the softmax, which gets it for free.
template <bool MIXED>
constexpr bool SCALE_IS_PENDING = FOLDS_SCALE && !(MIXED && HAS_TILE_MAP);
