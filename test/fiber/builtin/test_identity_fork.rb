# frozen_string_literal: true

require_relative "identity_helper"

# A scheduled fiber's Thread in a forked child.
class TestBuiltinSchedulerIdentityFork < IdentityTest
  def test_a_forked_child_has_none_of_the_main_programs_variables
    assert_program(<<~RUBY, ["[nil, false]"])
      main = Thread.current
      main.thread_variable_set(:key, :main)
      Fiber.schedule { Process.wait(fork { p [Thread.current.thread_variable_get(:key), Thread.current.equal?(main)] }) }
    RUBY
  end

  def test_it_is_the_main_thread_of_a_forked_child
    assert_program_like_threads(<<~RUBY, ["[true, true, true, :kept]", "true"])
      me = Thread.current
      me.thread_variable_set(:key, :kept)
      pid = fork do
        p [Thread.current.alive?, Thread.current.equal?(Thread.main), Thread.list == [Thread.current], Thread.current.thread_variable_get(:key)]
      end
      p Process.wait2(pid).last.success?
    RUBY
  end

  def test_its_trace_points_alone_go_on_in_a_forked_child
    assert_program_like_threads(<<~RUBY, ["[:own]"])
      def traced = nil
      seen = []
      own, other = %i[own other].map { |name| TracePoint.new(:call) { |point| seen << name if point.method_id == :traced } }
      own.enable(target_thread: Thread.current)
      other.enable(target_thread: Thread.main)
      Process.wait(fork { traced; own.disable; other.disable; traced; p seen })
    RUBY
  end

  def test_the_main_programs_trace_points_end_in_a_child_forked_without_it
    assert_program(<<~RUBY, %w[0])
      def traced = nil
      calls = 0
      TracePoint.new(:call) { |point| calls += 1 if point.method_id == :traced }.enable(target_thread: Thread.main)
      Fiber.schedule { Process.wait(fork { traced; p calls }) }
    RUBY
  end
end
