// The time steps of LSTMs and GRUs.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// Updates the states of one sample from the two shares of its gates, each of which has `width`.
inline void update_states(const float* of_input, const float* of_hidden, int64_t width,
                          float* hidden, float* cell) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t lanes = width - i;
    const auto gate = [&](int64_t number) HWY_ATTR {
      return load(of_input + number * width + i, lanes) +
             load(of_hidden + number * width + i, lanes);
    };
    if (cell != nullptr) {
      const Vector kept = hn::MulAdd(sigmoid(gate(1)), load(cell + i, lanes),
                                     times_sigmoid(hyperbolic_tangent(gate(2)), gate(0)));
      store(kept, cell + i, lanes);
      store(times_sigmoid(hyperbolic_tangent(kept), gate(3)), hidden + i, lanes);
    } else {
      const Vector fresh =
          hyperbolic_tangent(load(of_input + 2 * width + i, lanes) +
                             times_sigmoid(load(of_hidden + 2 * width + i, lanes), gate(0)));
      store(fresh + times_sigmoid(load(hidden + i, lanes) - fresh, gate(1)), hidden + i, lanes);
    }
  }
}

inline void run_recur(const Recurrence& recurrence, float* y, int64_t stride) {
  const Matrix& weights = recurrence.weights;
  const int64_t width = weights.columns;
  const int64_t batch = recurrence.batch;
  const Step bias{Step::Kind::kAdd, {recurrence.bias, weights.rows}};
  const Steps steps(&bias, recurrence.bias != nullptr ? 1 : 0);
  // For more samples than dot products suit, the weights are packed into panels of one tile's
  // width, if there are enough time steps to repay that.
  const bool packs = batch > kDotInputs && recurrence.length >= 4;
  // Even tiles come in several heights, and so suit any other number of samples.
  const int64_t panel = batch % kTileRows == 0 ? kTileWidth : kEvenVectors * kLanes;
  const int64_t packed = packs ? round_up(weights.rows, panel) * width : 0;
  float* panels = scratch(Scratch::kOuter, packed + batch * weights.rows);
  float* gates = panels + packed;
  for (int64_t row = 0; packs && row < weights.rows; row += panel) {
    transpose(static_cast<const float*>(weights.data) + row * width, width,
              std::min(panel, weights.rows - row), width, panels + row * width, panel);
  }
  const std::vector<int32_t> offsets = even_offsets(packs ? width : 0, panel);
  for (int64_t turn = 0; turn < recurrence.length; ++turn) {
    const int64_t time = recurrence.reversed ? recurrence.length - 1 - turn : turn;
    if (recurrence.kept_gates != nullptr)
      gates = recurrence.kept_gates + time * batch * weights.rows;
    if (batch <= kDotInputs) {
      const int64_t cycles = weights.rows * width * (batch + 4) / (2 * kLanes);
      run_ranges(weights.rows, kLine, cycles, [&](int64_t begin, int64_t end) {
        dot_outputs(weights, begin, end, recurrence.hidden, batch, gates, turn % 2 == 1);
        run_steps_on_block(steps, 0, batch, begin, end, weights.rows, gates);
      });
    } else if (packs) {
      run_ranges(weights.rows, panel, batch * weights.rows * width / kLanes,
                 [&](int64_t begin, int64_t end) {
                   // Every other step starts with the panels that the last one has left in the
                   // cache.
                   const int64_t count = ceil_div(end - begin, panel);
                   for (int64_t i = 0; i < count; ++i) {
                     const int64_t row = begin + (turn % 2 == 1 ? count - 1 - i : i) * panel;
                     const Finish finish = Finish{.addend = recurrence.bias}.from(0, row);
                     multiply_block(
                         {recurrence.hidden, width, batch},
                         {panels + row * width, offsets.data(), width, std::min(panel, end - row)},
                         {gates + row, weights.rows, false, &finish});
                   }
                 });
    } else {
      run_linear(weights, recurrence.hidden, batch, steps, gates);
    }
    run_ranges(batch, 1, 5 * batch * width, [&](int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t sample = begin; sample < end; ++sample) {
        const int64_t position = time * recurrence.time_stride + sample * recurrence.sample_stride;
        float* hidden = recurrence.hidden + sample * width;
        update_states(recurrence.gates + position * weights.rows, gates + sample * weights.rows,
                      width, hidden,
                      recurrence.cell != nullptr ? recurrence.cell + sample * width : nullptr);
        copy_floats(hidden, width, y + position * stride);
        if (recurrence.kept_cells != nullptr)
          copy_floats(recurrence.cell + sample * width, width,
                      recurrence.kept_cells + (time * batch + sample) * width);
      }
    });
  }
}

/// Writes the gradients of the gates at one `position`. It turns the sample's gradients of the
/// states, `hidden` and `cell`, into those of the states before, less what flows through the
/// weights.
inline void differentiate_states(const Recurrence& recurrence, const RecurrenceGradients& g,
                                 int64_t position, float* hidden, float* cell) {
  const int64_t width = recurrence.weights.columns;
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t lanes = width - i;
    const auto place = [&](int64_t number) {
      return position * recurrence.weights.rows + number * width + i;
    };
    const auto gate = [&](int64_t number) HWY_ATTR {
      return load(recurrence.gates + place(number), lanes) +
             load(recurrence.kept_gates + place(number), lanes);
    };
    const auto emit = [&](int64_t number, Vector gradient) HWY_ATTR {
      store(gradient, g.of_input + place(number), lanes);
      store(gradient, g.of_hidden + place(number), lanes);
    };
    const Vector one = all(1);
    const Vector dh = load(hidden + i, lanes) + load(g.dy + position * width + i, lanes);
    const Vector first = sigmoid(gate(0));
    const Vector second = sigmoid(gate(1));
    if (cell != nullptr) {
      const Vector before = load(g.cells_before + position * width + i, lanes);
      const Vector fresh = hyperbolic_tangent(gate(2));
      const Vector out = sigmoid(gate(3));
      const Vector squashed = hyperbolic_tangent(hn::MulAdd(second, before, first * fresh));
      const Vector dc =
          hn::MulAdd(dh * out, hn::NegMulAdd(squashed, squashed, one), load(cell + i, lanes));
      emit(0, dc * fresh * first * (one - first));
      emit(1, dc * before * second * (one - second));
      emit(2, dc * first * hn::NegMulAdd(fresh, fresh, one));
      emit(3, dh * squashed * out * (one - out));
      store(dc * second, cell + i, lanes);
      store(all(0), hidden + i, lanes);
    } else {
      const Vector recalled = load(recurrence.kept_gates + place(2), lanes);
      const Vector fresh =
          hyperbolic_tangent(hn::MulAdd(first, recalled, load(recurrence.gates + place(2), lanes)));
      const Vector of_fresh = dh * (one - second) * hn::NegMulAdd(fresh, fresh, one);
      emit(0, of_fresh * recalled * first * (one - first));
      emit(1, dh * (load(g.hidden_before + position * width + i, lanes) - fresh) * second *
                  (one - second));
      store(of_fresh, g.of_input + place(2), lanes);
      store(of_fresh * first, g.of_hidden + place(2), lanes);
      store(dh * second, hidden + i, lanes);
    }
  }
}

inline void run_recurrence_gradient(const Recurrence& recurrence, const RecurrenceGradients& g) {
  constexpr int64_t kWide = kEvenVectors * kLanes;
  const int64_t gates = recurrence.weights.rows;
  const int64_t width = recurrence.weights.columns;
  const int64_t batch = recurrence.batch;
  const int64_t count = ceil_div(width, kWide);
  float* panels = scratch(Scratch::kOuter, count * gates * kWide);
  for (int64_t first = 0; first < width; first += kWide) {
    pack_rows(static_cast<const float*>(recurrence.weights.data) + first, width, 1, gates,
              std::min(kWide, width - first), panels + first * gates, kWide);
  }
  const std::vector<int32_t> offsets = even_offsets(gates, kWide);
  // Samples do not depend on each other, so each thread takes its own through all time steps.
  run_ranges(
      batch, 4, recurrence.length * batch * gates * width / kLanes,
      [&](int64_t begin, int64_t end) {
        for (int64_t turn = 0; turn < recurrence.length; ++turn) {
          const int64_t time = recurrence.reversed ? turn : recurrence.length - 1 - turn;
          for (int64_t sample = begin; sample < end; ++sample) {
            differentiate_states(
                recurrence, g, time * batch + sample, recurrence.hidden + sample * width,
                recurrence.cell != nullptr ? recurrence.cell + sample * width : nullptr);
          }
          for (int64_t i = 0; i < count; ++i) {
            const int64_t first = (turn % 2 == 1 ? count - 1 - i : i) * kWide;
            multiply_block(
                {g.of_hidden + (time * batch + begin) * gates, gates, end - begin},
                {panels + first * gates, offsets.data(), gates, std::min(kWide, width - first)},
                {recurrence.hidden + begin * width + first, width, true, nullptr});
          }
        }
      });
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
