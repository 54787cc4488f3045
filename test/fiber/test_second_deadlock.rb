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
end
