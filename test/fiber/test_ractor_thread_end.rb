# frozen_string_literal: true

require "test/unit"

class TestFiberRactorThreadEnd < Test::Unit::TestCase
  def test_threads_end_in_several_ractors_at_once
    assert_in_out_err([], <<~RUBY, ["[45, 45, 45, 45]"], timeout: 60)
      Warning[:experimental] = false
      GC.disable
      p Array.new(4) { Ractor.new { Array.new(10) { |index| Thread.new { sleep(0.001) && index } }.sum(&:value) } }.map(&:take)
    RUBY
  end
end
