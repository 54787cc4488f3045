# frozen_string_literal: true

require "test/unit"

class TestFiberForkInterruptLock < Test::Unit::TestCase
  # A thread takes its own lock as it wakes up, so one fork in a few hundred finds one taken.
  def test_fork_beside_threads_that_wake_up
    omit "no fork" unless Process.respond_to?(:fork)
    assert_in_out_err([], <<~RUBY, %w[true], timeout: 120)
      64.times { |index| Thread.new { loop { IO.select(nil, nil, nil, 0.0001 * (index % 10 + 1)) } } }
      enough = Thread.new { sleep 4 }
      p((1..).lazy.take_while { |count| count == 1 || enough.alive? }.all? do
        child = Process.detach(fork { exit!(true) })
        child.join(#{EnvUtil.apply_timeout_scale(10)}) || !Process.kill(:KILL, child.pid)
      end)
    RUBY
  end
end
