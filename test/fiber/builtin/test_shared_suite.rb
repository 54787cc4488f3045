# frozen_string_literal: true

require_relative "helper"

# Runs the tests that were written for the reference scheduler, one directory
# up, on the built-in one.
class TestBuiltinSchedulerSharedSuite < BuiltinSchedulerTest
  RUNNER = File.expand_path("../../runner.rb", __dir__)
  # A forked child runs none of the built-in scheduler's fibers.
  ALL_BUT_FORKED_FIBERS = "--name=!/test_child_hands_the_lock_to_a_fiber_of_the_thread_that_forked/"

  # The built-in scheduler has native hooks already.
  Dir.glob("../test_*.rb", base: __dir__).grep_v(/native_hooks/).each do |relative|
    path = File.expand_path(relative, __dir__)

    define_method(File.basename(path, ".rb")) do
      command = [{ "RUBY_TEST_FIBER_SCHEDULER" => "builtin" }, RUNNER, "--ruby=#{EnvUtil.rubybin}", ALL_BUT_FORKED_FIBERS, path]
      output, _, status = EnvUtil.invoke_ruby(command, "", true, :merge_to_stdout, timeout: 300)
      assert_match(/^[1-9]\d* tests, \d+ assertions, 0 failures, 0 errors/, output)
      assert_predicate status, :success?, output
    end
  end

  def test_the_substitute_is_in_place
    arguments = [{ "RUBY_TEST_FIBER_SCHEDULER" => "builtin" }, "-r#{__dir__}/../scheduler"]
    assert_in_out_err(arguments, "puts Scheduler, IOBufferScheduler", ["Fiber::BuiltinScheduler"] * 2)
  end

  def test_a_failed_assertion_in_a_fiber_fails_its_test
    thread = Thread.new do
      Thread.current.report_on_exception = false
      Fiber.set_scheduler(:builtin)
      Fiber.schedule { sleep(0) && assert_equal(1, 2) }
    end
    assert_raise(Test::Unit::AssertionFailedError) { thread.join }
  end
end
