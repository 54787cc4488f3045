# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerStackMemory < BuiltinSchedulerTest
  { none: "sleep 0.05", light: "Fiber.schedule { sleep 0.001 }; sleep 0.02", constant: "Fiber.schedule { sleep 0 }; sleep 0" }.each do |name, traffic|
    define_method("test_the_stacks_of_a_burst_are_given_back_with_#{name == :none ? "no" : name}_traffic") do
      linux_only
      omit "the sanitizer keeps freed memory" if sanitized?
      # The test runner asks for the smallest stacks, which an unoptimized build would overflow.
      assert_program(<<~RUBY, %w[true], env: { "RUBY_FIBER_MACHINE_STACK_SIZE" => (512 << 10).to_s })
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

  # A stack that was given back costs a page fault when it is used again. A pause may lose some waves their stacks.
  def test_the_next_wave_of_fibers_finds_its_stacks_in_place
    linux_only
    omit "the sanitizer keeps memory of its own for each stack" if sanitized?
    assert_program(<<~RUBY, %w[true])
      def page_faults = File.read("/proc/self/stat").rpartition(")").last.split[7].to_i
      faults = Array.new(20) do
        before = page_faults
        1000.times { Fiber.schedule { sleep 0 } }
        scheduler.run
        page_faults - before
      end
      puts faults.min < 500 || faults
    RUBY
  end

  def test_the_address_space_of_a_burst_is_given_back
    linux_only
    assert_program(<<~RUBY, %w[true 3000])
      def mapped = File.read("/proc/self/statm").to_i
      def burst(gate = Thread::Queue.new) = Array.new(3000) { start { gate.pop || 1 } }.tap { yield gate.close }.sum(&:value)
      Fiber.schedule do
        before = peak = mapped
        burst { peak = mapped }
        goal = before + (peak - before) / 4
        limit = now + 10
        sleep 0.05 until mapped < goal || now > limit
        p mapped < goal, burst {}
      end
    RUBY
  end
end
