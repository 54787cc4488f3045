# frozen_string_literal: true

require "test/unit"

class TestFiberJITRegistration < Test::Unit::TestCase
  def test_code_gc_finds_parked_fibers_among_collected_ones
    omit "no YJIT" unless defined?(RubyVM::YJIT)
    assert_separately(%w[--yjit-call-threshold=1 --yjit-code-gc], <<~RUBY, ignore_stderr: true)
      require "continuation"
      def twice(number) = Fiber.yield + number * 2
      fibers = Array.new(300) do |number|
        Thread.new { callcc { |continuation| continuation.call } }.join
        Fiber.new { twice(number) }.tap(&:resume).then { |fiber| fiber if number.even? }
      end
      GC.start
      RubyVM::YJIT.code_gc
      assert_equal 1.step(by: 4).first(150), fibers.compact.map { |fiber| fiber.resume(1) }
    RUBY
  end
end
