# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerStress < BuiltinSchedulerTest
  def setup
    super
    needs_method(Fiber, :join)
  end

  def test_random_mix = assert_survives

  def test_random_mix_with_time_slices
    omit "this scheduler has no time slices" unless Fiber::BuiltinScheduler.method_defined?(:time_slice=)
    assert_survives("TIME_SLICE" => "0.0001")
  end

  def test_a_stall_is_reported
    program = "Watchdog.new(2).watch { |watchdog| watchdog.on_stall { abort 'asleep' }; watchdog.beat; sleep }"
    assert_in_out_err(["-r#{__dir__}/stress/watchdog", "-e", program], "", [], /a wake-up was lost.*^asleep$/m, success: false, timeout: 60)
  end

  private

  def assert_survives(settings = {})
    environment = { "MIX" => nil, "TIME_SLICE" => nil, **settings }
    output, _, status = EnvUtil.invoke_ruby([environment, "#{__dir__}/stress.rb", "100000"], "", true, :merge_to_stdout, timeout: 300)
    assert_match(/^ok\n\z/, output)
    assert_predicate status, :success?, output
  end
end
