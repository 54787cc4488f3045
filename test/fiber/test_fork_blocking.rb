# frozen_string_literal: true

require "test/unit"

class TestFiberForkBlocking < Test::Unit::TestCase
  def setup
    omit "no fork" unless Process.respond_to?(:fork)
  end

  # `code` runs in a non-blocking fiber and sets `pid`. Both processes then report.
  def assert_only_the_child_blocks(code)
    assert_in_out_err([], <<~RUBY, ["[true, 1]", "[false, false]", "[true, 1]", "[false, false]"], success: true)
      $stdout.sync = true
      def report = p([Fiber.current.blocking?, Fiber.blocking?])
      Fiber.new(blocking: false) do
        #{code}
        next Process.wait(pid) && report if pid

        report
        Fiber.new(blocking: false) { report }.resume
        Fiber.blocking { nil }
        report
        exit!(true)
      end.resume
    RUBY
  end

  def test_fork_in_a_non_blocking_fiber
    assert_only_the_child_blocks("pid = fork")
  end

  def test_child_goes_on_blocking_after_the_block_that_it_was_forked_in
    assert_only_the_child_blocks("pid = Fiber.blocking { fork }")
  end

  def test_fork_in_a_blocking_fiber_is_counted_once
    assert_in_out_err([], <<~RUBY, %w[1 false], success: true)
      Fiber.new(blocking: true) do
        Process.wait(fork { p Fiber.blocking?, Fiber.new { Fiber.blocking? }.resume })
      end.resume
    RUBY
  end
end
