# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerGroupModel < BuiltinSchedulerTest
  def test_random_trees = assert_keeps_the_rules

  def test_random_trees_with_time_slices
    omit "this scheduler has no time slices" unless Fiber::BuiltinScheduler.method_defined?(:time_slice=)
    assert_keeps_the_rules("1001", "0.0001")
  end

  private

  def assert_keeps_the_rules(*arguments)
    assert_in_out_err(["#{__dir__}/group_model.rb", "1000", *arguments], "", %w[ok], [], success: true, timeout: 300)
  end
end
