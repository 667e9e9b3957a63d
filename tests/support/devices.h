// Runs a test once on each device of this machine:
//
//     class Linear : public DeviceTest {};
//     TEST_ON_EVERY_DEVICE(Linear);
//     TEST_P(Linear, AddsItsBias) { Tensor x = Tensor::full(device(), {2, 3}, 1); ... }
//
// The cases are named like `Linear.AddsItsBias/cuda`, so `--gtest_filter='*/cuda'` picks a device.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "framework/core/device.h"

namespace backspool {

/// The name of each back end that has a device here, "cpu" first. Each is a valid `--device`.
const std::vector<std::string>& available_devices();

/// `GetParam()` is the device's name.
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  static Device& device();
};

}  // namespace backspool

#define TEST_ON_EVERY_DEVICE(suite)                                                      \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(::backspool::available_devices()), \
                           [](const auto& device) { return device.param; })
