# frozen_string_literal: true

# Usage: ruby tool/stage.rb DIRECTORY < PATHS
# Given the paths that the series has added up to some patch, writes those of our
# files into DIRECTORY as they stand at that patch, and prints their paths.
#
# A line of C arrives with a later file if it includes that file, or ends in a comment
# that is only its name, such as /* api/join.c */. If the comment has the line to
# itself, so does the paragraph below it, up to a blank line outside any braces.
require "fileutils"

MARK = %r{/\* (\w+/\w+\.[ch]) \*/$|^# *include "scheduler/(.+)"}

def paragraph_size(lines)
  depth = 0
  lines.index { |line| (depth += line.count("{") - line.count("}")).negative? || (depth.zero? && line == "\n") } || lines.size
end

def stage(text, present)
  lines = text.lines
  kept = +""
  while (line = lines.shift)
    name = line.match(MARK)&.captures&.compact&.first
    abort "No such file of ours: scheduler/#{name}" if name && !File.exist?("scheduler/#{name}")

    if name.nil? || present.include?("scheduler/#{name}") then kept << line
    elsif line.lstrip.start_with?("/*") then lines.shift(paragraph_size(lines))
    end
  end
  kept == text ? text : kept.gsub(/\n{3,}/, "\n\n").gsub(/\n+(\n\}|\n\z)/, '\1')
end

directory = ARGV.fetch(0)
present = $stdin.readlines(chomp: true)
present.each do |path|
  source = path == "scheduler_builtin.c" ? "scheduler.c" : path
  next unless File.file?(source)

  text = File.binread(source)
  FileUtils.mkdir_p(File.dirname("#{directory}/#{path}"))
  File.binwrite("#{directory}/#{path}", path.end_with?(".c", ".h") ? stage(text, present) : text)
  puts path
end
