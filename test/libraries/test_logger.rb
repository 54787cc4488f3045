# frozen_string_literal: true

require "logger"
require "tmpdir"
require_relative "helper"

class TestLogger < LibraryTest
  FORMAT = proc { |_severity, _time, _name, message| "#{message}\n" }
  LONG = 300_000 # more than a pipe holds

  test "lines stay whole and in order while a full pipe parks the writers" do
    reader, logger = piped_logger
    writers = fibers(5) { |index| logger.info(index.to_s * LONG) }
    assert_waiting({ io: 1, lock: 4 }, writers)
    lines = Array.new(5) { reader.gets(chomp: true) }
    assert_equal [%w[0 1 2 3 4], [LONG] * 5], [lines.map(&:squeeze), lines.map(&:size)]
  end

  test "a writer that times out on the lock leaves the logger usable" do
    reader, logger = piped_logger
    Fiber.schedule { logger.info("x" * LONG) }
    assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { logger.info("lost") } }
    Fiber.schedule { logger.info("next") }
    assert_equal [LONG + 1, "next\n"], [reader.gets.size, reader.gets]
  end

  test "a closed reader frees the writers, and the logger can be reopened" do
    reader, logger = piped_logger
    _, warnings = capture_io do
      writers = fibers(3) { logger.info("x" * LONG) }
      reader.close
      writers.each(&:join)
    end
    assert_equal 3, warnings.scan("log writing failed").size
    logger.reopen(output = StringIO.new).info("back")
    assert_equal "back\n", output.string
  end

  test "fibers and a thread lose no line across rotations" do
    Dir.mktmpdir do |directory|
      logger = Logger.new("#{directory}/log", 100, 1000, formatter: FORMAT)
      write = ->(name) { 100.times { |number| logger.info("#{name} #{number}") && sleep(0) } }
      [Thread.new(10, &write), *fibers(10, &write)].each(&:join)
      logger.close
      files = Dir.children(directory)
      lines = files.flat_map { |file| File.readlines("#{directory}/#{file}", chomp: true) }.grep_v(/\A#/)
      assert_operator files.size, :>, 1
      assert_equal [*0..10].product([*0...100]).map { |pair| pair.join(" ") }.sort, lines.sort
    end
  end

  test "with_level applies to one fiber" do
    logger = Logger.new(output = StringIO.new, level: :info, formatter: FORMAT)
    gate = Thread::Queue.new
    verbose = Fiber.schedule { logger.with_level(:debug) { logger.debug(gate.pop) } }
    logger.debug("hidden")
    gate << "shown"
    verbose.join
    assert_equal "shown\n", output.string
  end

  private

  def piped_logger
    reader, writer = IO.pipe.each { |io| release(io) }
    [reader, Logger.new(writer, formatter: FORMAT)]
  end
end
