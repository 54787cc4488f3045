# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerStackMemory < BuiltinSchedulerTest
  { none: "sleep 0.05", light: "Fiber.schedule { sleep 0.001 }; sleep 0.02", constant: "Fiber.schedule { sleep 0 }; sleep 0" }.each do |name, traffic|
    define_method("test_the_stacks_of_a_burst_are_given_back_with_#{name == :none ? "no" : name}_traffic") do
      linux_only
      omit "the sanitizer keeps freed memory" if sanitized?
      assert_program(<<~RUBY, %w[true])
        def resident = File.read("/proc/self/statm").split[1].to_i
        def descend(depth, &bottom) = depth.zero? ? bottom.call : [depth].each_entry { descend(depth - 1, &bottom) }
        Fiber.schedule do
          before = resident
          gate = Thread::Queue.new
          burst = Array.new(1000) { start { descend(40) { gate.pop } } }
          goal = before + (resident - before) / 3
          gate.close
          burst.each(&:value)
          limit = now + 10
          (#{traffic}) until resident < goal || now > limit
          p resident < goal
        end
      RUBY
    end
  end
end
