# frozen_string_literal: true

require "test/unit"

class TestFiberStackLayout < Test::Unit::TestCase
  def test_neither_stack_overflows_into_the_other
    assert_separately([], <<~RUBY, timeout: 60)
      def recurse = 1 + recurse
      nested = Array.new(100_000).inject([]) { |inner, _| [inner] }
      # The stacks meet at the first method's locals.
      def around = (first, second = "first", "second"; yield; [first, second])
      [-> { recurse }, -> { nested.hash }].each do |overflow|
        assert_equal %w[first second], Fiber.new { around { assert_raise(SystemStackError, &overflow) } }.resume
      end
    RUBY
  end
end
