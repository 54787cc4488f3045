# frozen_string_literal: true

require "nio"
require_relative "native_helper"

# NIO::Selector#select waits in C without the GVL, for as long as it takes.
class TestNio4r < NativeTest
  compare "select lets the writer run", OVERLAPPING do
    pipes = Array.new(3) { IO.pipe.each { |io| release(io) } }
    selects = strands(3) { |index| selector(pipes[index].first).select.map { |monitor| monitor.io.readpartial(8) } }
    assert_equal([["2"], ["0"], ["1"]], [2, 0, 1].map { |index| pipes[index].last.write(index) && selects[index].value })
  end

  compare "select lets the writer run after many brief calls", OVERLAPPING do
    reader, writer = IO.pipe.each { |io| release(io) }
    polled = Thread::Queue.new
    waiter = strand do
      selector = selector(reader)
      polled << Array.new(200) { selector.select(0) }.uniq
      selector.select.map(&:io)
    end
    assert_equal [nil], polled.pop
    writer << "x"
    assert_equal [reader], waiter.value
  end

  compare "wakeup, Timeout and its own timeout each end a select" do
    reader, = IO.pipe.each { |io| release(io) }
    selector = selector(reader)
    assert_equal %i[returned ensure], interrupted(->(_thread) { selector.wakeup }) { selector.select }
    strand { assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { selector(reader).select } } }.join
    assert_nil strand { selector.select(0.01) }.value
  end

  private

  def selector(io) = NIO::Selector.new.tap { |selector| selector.register(io, :r) }
end
