# frozen_string_literal: true

require "test/unit"

class TestFiberSecondDeadlock < Test::Unit::TestCase
  def test_second_deadlock_is_reported
    assert_in_out_err([], <<~RUBY, %w[fatal fatal])
      2.times do
        Thread::Queue.new.pop
      rescue Exception => error
        puts error.class
      end
    RUBY
  end

  def test_deadlock_that_is_held_back_is_reported_once
    omit "no fork" unless Process.respond_to?(:fork)
    assert_in_out_err([], <<~RUBY, %w[1])
      queue = Thread::Queue.new
      reports = 0
      trap(:USR1) { queue.close }
      Thread.handle_interrupt(Object => :never) do
        child = fork do
          sleep 0.1
          Process.kill(:USR1, Process.ppid)
        end
        queue.pop
        Process.wait(child)
        while Thread.pending_interrupt? && reports < 3
          begin
            Thread.handle_interrupt(Object => :immediate) { Thread.pass }
          rescue Exception
            reports += 1
          end
        end
        p reports
        $stdout.flush
        exit!
      end
    RUBY
  end
end
