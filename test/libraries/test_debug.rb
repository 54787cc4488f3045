# frozen_string_literal: true

require "open3"
require "rbconfig"
require_relative "helper"

# The debug gem keeps its state on Thread.current, and steps with a TracePoint for that thread.
class TestDebug < LibraryTest
  %w[threads fibers].each do |kind|
    define_method(:"test_stepping_stays_in_the_strand_that_stopped_in_#{kind}") do
      output = debug(kind, "p [name, Thread.current.name]", "next", "p [name, result]", "next", "p [name, result]", "next", "p [name, result]", "continue")
      assert_equal ['["second", "second"]', '["second", nil]', '["second", nil]', '["second", "SECOND"]'], output.scan(/=> (\[.*)/).flatten, output
      assert_includes output, "results: FIRST! SECOND! THIRD!"
    end

    define_method(:"test_the_backtrace_and_an_assignment_are_the_stopped_strand_s_in_#{kind}") do
      output = debug(kind, "backtrace", 'eval name = "changed"', "continue")
      assert_equal ["second"], output.scan(/Object#work\(name="(\w+)"/).flatten.uniq, output
      assert_includes output, "results: FIRST! CHANGED! THIRD!"
    end
  end

  private

  def debug(kind, *commands)
    settings = { "RUBY_DEBUG_NO_COLOR" => "1", "RUBY_DEBUG_NO_RC" => "1", "RUBY_DEBUG_NO_RELINE" => "1", "RUBY_DEBUG_HISTORY_FILE" => File::NULL }
    Open3.popen2e(settings, RbConfig.ruby, File.join(__dir__, "debuggee.rb"), kind) do |input, output, child|
      input.puts(commands)
      input.close
      Process.kill(:KILL, child.pid) unless child.join(TIME_LIMIT)
      output.read.tap { |text| assert_predicate child.value, :success?, text }
    end
  end
end
